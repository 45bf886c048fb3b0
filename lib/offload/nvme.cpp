#include "offload/nvme.hpp"

#include <ATen/ops/empty.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <future>

#include "drawbar/error.hpp"

namespace drawbar::offload {
namespace {

// A range of blocks in a swap file, and the unbacked addresses that its tensor points at.
struct Blocks final : tensor::Extent {
  Blocks(std::shared_ptr<Nvme> owner, int64_t used)
      : nvme(std::move(owner)),
        bytes(used),
        offset(nvme->file().allocate(round_up(bytes))),
        address(mmap(nullptr, static_cast<size_t>(bytes), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (address == MAP_FAILED) throw Error("there are no addresses left for the offloaded state; raise `ulimit -v`");
  }
  Blocks(Blocks&&) = delete;
  ~Blocks() override {
    munmap(address, static_cast<size_t>(bytes));
    // A forked data worker shares the file.
    if (getpid() == process) nvme->file().release(offset, round_up(bytes));
  }
  tensor::Disk& disk() const override { return *nvme; }

  std::shared_ptr<Nvme> nvme;
  int64_t bytes;
  int64_t offset;
  void* address;
  pid_t process = getpid();
};

// A tensor's bytes in its file, and memory for the blocks that they touch.
struct Window {
  explicit Window(const at::Tensor& on_disk)
      : blocks(dynamic_cast<const Blocks*>(tensor::extent_of(on_disk))),
        begin(blocks->offset + (on_disk.storage_offset() * on_disk.element_size())),
        end(begin + static_cast<int64_t>(on_disk.nbytes())),
        memory(at::empty({round_up(end) - round_down(begin) + block_bytes}, at::kByte)) {
    const auto address = reinterpret_cast<int64_t>(memory.const_data_ptr());
    memory = memory.slice(0, round_up(address) - address);
  }

  std::span<std::byte> between(int64_t first, int64_t last) const {
    return {static_cast<std::byte*>(memory.data_ptr()) + (first - round_down(begin)),
            static_cast<size_t>(last - first)};
  }
  at::Tensor values(at::ScalarType type) const { return memory.narrow(0, begin % block_bytes, end - begin).view(type); }

  const Blocks* blocks;
  int64_t begin;
  int64_t end;
  at::Tensor memory;
};

// Jobs that are in memory together: one, or as many as fill a buffer. Making it starts their reads.
class Batch {
 public:
  Batch(c10::ThreadPool& threads, int64_t request_bytes, const std::vector<tensor::Job>& jobs, size_t first)
      : threads_(&threads), request_bytes_(request_bytes), first_(first) {
    std::vector<Window> reads;
    for (int64_t bytes = 0; end() < jobs.size() && bytes < config::nvme_buffer_bytes;) {
      const tensor::Job& job = jobs[end()];
      std::vector<at::Tensor>& values = values_.emplace_back();
      for (const tensor::Operand& operand : job) {
        if (!tensor::is_on_disk(values.emplace_back(operand.values))) continue;
        const Window window(operand.values);
        values.back() = window.values(operand.values.scalar_type());
        bytes += window.memory.numel();
        if (operand.reads) reads.push_back(window);
        if (operand.writes) writes_.push_back(window);
      }
    }
    for (const Window& window : reads) start(window, round_down(window.begin), round_up(window.end), &SwapFile::read);
  }
  Batch(Batch&&) = delete;
  ~Batch() { std::ranges::for_each(requests_, &std::shared_future<void>::wait); }

  size_t end() const { return first_ + values_.size(); }
  void wait() { std::ranges::for_each(requests_, &std::shared_future<void>::get); }

  void work_and_start_writes(const tensor::JobWork& work) {
    wait();
    work(first_, values_);
    for (const Window& window : writes_) {
      // The blocks at the two ends may be shared with other tensors.
      const bool is_last = window.end == window.blocks->offset + window.blocks->bytes;
      const int64_t first = std::min(round_up(window.begin), window.end);
      const int64_t last =
          is_last && first < window.end ? round_up(window.end) : std::max(first, round_down(window.end));
      start(window, window.begin, first, &SwapFile::patch);
      start(window, first, last, &SwapFile::write);
      start(window, last, window.end, &SwapFile::patch);
    }
  }

 private:
  void start(const Window& window, int64_t first, int64_t last, auto operation) {
    for (; first < last; first += request_bytes_) {
      const auto request = std::make_shared<std::packaged_task<void()>>(
          [file = &window.blocks->nvme->file(), operation, first,
           memory = window.between(first, std::min(last, first + request_bytes_))] {
            (file->*operation)(first, memory);
          });
      requests_.push_back(request->get_future());
      threads_->run([request] { (*request)(); });
    }
  }

  c10::ThreadPool* threads_;
  int64_t request_bytes_;
  size_t first_;
  std::vector<std::vector<at::Tensor>> values_;
  std::vector<Window> writes_;
  std::vector<std::shared_future<void>> requests_;
};

}  // namespace

Nvme::Nvme(const config::NvmePath& path)
    : file_(path.folder, path.origin), request_bytes_(round_up(path.block_size)), threads_(path.queue_depth) {}

at::Tensor Nvme::zeros(int64_t count, at::ScalarType type) {
  if (count == 0) return at::empty({0}, type);
  auto blocks = std::make_unique<Blocks>(shared_from_this(), count * static_cast<int64_t>(c10::elementSize(type)));
  void* address = blocks->address;
  return tensor::wrap_extent(std::move(blocks), address, count, type);
}

// One buffer is being written, one is worked on, and the others are being read.
void Nvme::run(const std::vector<tensor::Job>& jobs, const tensor::JobWork& work) {
  std::deque<Batch> batches;
  size_t done = 0;  // of those, the ones that have been worked on
  for (size_t next = 0; next < jobs.size() || !batches.empty();) {
    if (next < jobs.size() && batches.size() < config::nvme_buffer_count) {
      next = batches.emplace_back(threads_, request_bytes_, jobs, next).end();
    } else if (done < std::min<size_t>(2, batches.size())) {
      batches[done++].work_and_start_writes(work);
    } else {
      batches.front().wait();
      batches.pop_front();
      --done;
    }
  }
}

void Nvme::run_in_parts(const tensor::Job& whole, const PartWork& work) {
  constexpr int64_t part_size = int64_t{1} << 20;
  std::vector<tensor::Job> jobs;
  for (int64_t first = 0; first < whole[0].values.numel(); first += part_size) {
    for (tensor::Operand& part : jobs.emplace_back(whole)) part.values = part.values.slice(0, first, first + part_size);
  }
  tensor::run_jobs(jobs, [&](size_t job, const std::vector<std::vector<at::Tensor>>& values) {
    for (const std::vector<at::Tensor>& parts : values) work(parts, static_cast<int64_t>(job++) * part_size);
  });
}

}  // namespace drawbar::offload
