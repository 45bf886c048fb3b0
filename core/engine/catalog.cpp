#include "engine/catalog.hpp"

#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <unordered_map>

#include "base/access.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/lazy.hpp"
#include "tensor/messages.hpp"

namespace drawbar::engine {
namespace {

using Json = nlohmann::json;
using Sizes = std::vector<int64_t>;
using util::quote;

// Names need not be UTF-8, so lists travel as CBOR.
std::string pack(const Json& list) {
  const std::vector<uint8_t> bytes = Json::to_cbor(list);
  return {bytes.begin(), bytes.end()};
}

// Returns the properties of a tensor that all ranks which hold it must agree on.
Json identity_of(const LocalTensor& local) {
  return {local.names, local.whole_shape, local.role, local.tensor.scalar_type()};
}

std::string describe(const Json& identity) {
  constexpr std::array roles{"the parameter ", "the frozen parameter ", "the buffer "};
  const std::string ties =
      identity[0].size() > 1 ? " (tied to " + quote(identity[0].back().get<std::string>()) + ")" : "";
  return roles.at(identity[2]) + quote(identity[0][0].get<std::string>()) + ties + ", " +
         c10::toString(identity[3].get<at::ScalarType>()) + " " + identity[1].dump();
}

[[noreturn]] void refuse_difference(int rank, const std::string& has, int other, const std::string& other_has) {
  throw InputError("the ranks' models differ: rank " + std::to_string(rank) + " has " + has + " where rank " +
                   std::to_string(other) + " has " + other_has + "; build the same model on every rank");
}

void compare_with_first_rank(const std::vector<LocalTensor*>& shared, const ProcessGroup& world) {
  std::vector<Json> own;
  own.reserve(shared.size());
  for (const LocalTensor* local : shared) own.push_back(identity_of(*local));
  const auto first = Json::from_cbor(tensor::broadcast_text(world, pack(own), "model")).get<std::vector<Json>>();
  const auto [mine, theirs] = std::ranges::mismatch(own, first);
  if (mine == own.end() && theirs == first.end()) return;
  refuse_difference(world.rank(), mine != own.end() ? describe(*mine) : "nothing", 0,
                    theirs != first.end() ? describe(*theirs) : "nothing");
}

// A part's offsets within the whole tensor, and its shape.
using Box = std::pair<Sizes, Sizes>;

bool overlap(const Box& a, const Box& b) {
  for (size_t d = 0; d < a.first.size(); ++d) {
    if (std::max(a.first[d], b.first[d]) >= std::min(a.first[d] + a.second[d], b.first[d] + b.second[d])) return false;
  }
  return true;
}

struct Gathered {
  Json identity;
  int first_holder;
  std::map<Box, std::vector<int>> holders{};
};

void check_filled(const Gathered& tensor) {
  int64_t count = 0;
  bool overlaps = false;
  for (auto box = tensor.holders.begin(); box != tensor.holders.end(); ++box) {
    count += c10::multiply_integers(box->first.second);
    overlaps = overlaps || std::any_of(tensor.holders.begin(), box,
                                       [&](const auto& other) { return overlap(box->first, other.first); });
  }
  if (overlaps || count != c10::multiply_integers(tensor.identity[1].get<Sizes>()))
    throw InputError("the ranks' parts of " + describe(tensor.identity) +
                     ", overlap or leave a gap; check their offsets");
}

std::map<std::string, Gathered> gather_parts(const std::vector<LocalTensor*>& parts, const ProcessGroup& world) {
  Json own = Json::array();
  for (const LocalTensor* part : parts)
    own.push_back({identity_of(*part), Box(part->offsets, part->tensor.sizes().vec())});
  std::map<std::string, Gathered> tensors;
  for (int rank = 0; const std::string& list : tensor::gather_texts(world, pack(own), "model parts")) {
    for (const Json& part : Json::from_cbor(list)) {
      Gathered& tensor = tensors.try_emplace(part[0][0][0].get<std::string>(), part[0], rank).first->second;
      if (tensor.identity != part[0])
        refuse_difference(rank, describe(part[0]), tensor.first_holder, describe(tensor.identity));
      tensor.holders[part[1].get<Box>()].push_back(rank);
    }
    ++rank;
  }
  return tensors;
}

}  // namespace

at::Tensor LocalTensor::initial_values(at::Device device) const {
  const at::TensorOptions options = tensor.options().device(device);
  const bool makes = make && (is_made_by_all || replicas->rank() == 0);
  // A weight that an earlier engine has sharded is lazy, and gives its values to a clone.
  const at::Tensor own = tensor::LazyStorage::of(tensor) != nullptr ? tensor.detach().clone() : tensor;
  const at::Tensor source = makes ? make() : own;
  at::Tensor values = make && !makes ? tensor.new_empty(tensor.sizes(), options) : source.variable_data().to(options);
  if (values.sizes() != tensor.sizes())
    throw Error("the values made for " + quote(name()) + " have another shape than it has");
  // An expanded tensor cannot be written to.
  if (!values.is_non_overlapping_and_dense()) values = values.contiguous();
  replicas->broadcast(values, 0, name());
  return values;
}

at::Tensor LocalTensor::part_of(const at::Tensor& whole) const {
  at::Tensor box = whole;
  for (int64_t d = 0; const int64_t offset : offsets) {
    box = box.narrow(d, offset, tensor.size(d));
    ++d;
  }
  return box;
}

Catalog::Catalog(std::deque<LocalTensor>& local_tensors, const tensor::Communicator& world,
                 const std::vector<int>& tensor_parallel_ranks) {
  std::vector<LocalTensor*> shared;
  std::vector<LocalTensor*> parts;
  for (LocalTensor& local : local_tensors) (local.is_part ? parts : shared).push_back(&local);
  compare_with_first_rank(shared, Access::group_on(world));
  for (LocalTensor* local : shared) {
    local->id = tensors_.size();
    tensors_.push_back({local->names, local->whole_shape, local->role, local->tensor.scalar_type()});
    own_.push_back(local);
  }

  std::vector<int> everyone(static_cast<size_t>(world.size()));
  std::iota(everyone.begin(), everyone.end(), 0);
  Sets sets{{everyone, shared}};
  list_parts(parts, Access::group_on(world), sets);
  for (size_t id = 0; id < tensors_.size(); ++id) {
    for (const std::string& name : tensors_[id].names) ids_.emplace(name, id);
  }
  // Buckets follow the model's order. If replicas differ in it, the first broadcast of their values fails.
  std::unordered_map<const LocalTensor*, size_t> places;
  for (const LocalTensor& local : local_tensors) places.emplace(&local, places.size());
  for (auto& [ranks, set] : sets)
    std::ranges::sort(set, {}, [&](const LocalTensor* local) { return places.at(local); });
  join_replicas(sets, world, tensor_parallel_ranks);
}

void Catalog::list_parts(const std::vector<LocalTensor*>& parts, const ProcessGroup& world, Sets& sets) {
  std::map<std::string, LocalTensor*> by_name;
  for (LocalTensor* part : parts) by_name[part->name()] = part;
  for (const auto& [name, tensor] : gather_parts(parts, world)) {
    check_filled(tensor);
    LocalTensor* own = by_name[name];
    tensors_.push_back({tensor.identity[0], tensor.identity[1], tensor.identity[2], tensor.identity[3]});
    own_.push_back(own);
    for (int64_t start = 0; const auto& [box, holders] : tensor.holders) {
      std::vector<LocalTensor*>& set = sets[holders];
      if (std::ranges::binary_search(holders, world.rank())) {
        own->id = tensors_.size() - 1;
        own->start = start;
        set.push_back(own);
      }
      start += c10::multiply_integers(box.second);
    }
  }
}

// Makes a communicator for each replica group. Groups that share no rank are made by the same split.
void Catalog::join_replicas(const Sets& sets, const tensor::Communicator& world,
                            const std::vector<int>& tensor_parallel_ranks) {
  std::vector<const Sets::value_type*> waiting;
  for (const auto& set : sets) waiting.push_back(&set);
  while (!waiting.empty()) {
    std::set<int> busy;
    const Sets::value_type* own = nullptr;
    std::erase_if(waiting, [&](const Sets::value_type* set) {
      if (std::ranges::any_of(set->first, [&](int rank) { return busy.contains(rank); })) return false;
      busy.insert(set->first.begin(), set->first.end());
      if (std::ranges::binary_search(set->first, world.rank())) own = set;
      return true;
    });
    const tensor::Communicator joined = world.split(own != nullptr ? own->first : std::vector{world.rank()});
    if (own == nullptr) continue;
    const auto is_holder = [&](int rank) { return std::ranges::binary_search(own->first, rank); };
    replicas_.push_back({joined, Access::group_on(joined), own->first, own->second,
                         static_cast<int>(std::ranges::count_if(tensor_parallel_ranks, is_holder))});
    for (LocalTensor* local : own->second) local->replicas = &replicas_.back().group;
  }
}

std::optional<size_t> Catalog::find(const std::string& name) const {
  const auto found = ids_.find(name);
  return found != ids_.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace drawbar::engine
