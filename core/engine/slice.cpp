#include "engine/slice.hpp"

#include <ATen/ops/tensor.h>

#include "drawbar/util/log.hpp"

namespace drawbar::engine {

std::vector<SliceAddress> gather_addresses(const std::vector<Slice>& own, const std::vector<size_t>& held,
                                           const ProcessGroup& replicas) {
  constexpr int64_t fields = 4;
  std::vector<int64_t> numbers;
  for (const Slice& slice : own) {
    const auto place = std::ranges::lower_bound(held, slice.parameter);
    if (place == held.end() || *place != slice.parameter) continue;
    numbers.insert(numbers.end(), {place - held.begin(), slice.offset, slice.count(), slice.is_primary ? 1 : 0});
  }
  const std::vector<at::Tensor> copies(static_cast<size_t>(replicas.size()), at::tensor(numbers, at::kLong));
  std::vector<SliceAddress> addresses;
  for (int rank = 0; const at::Tensor& table : replicas.all_to_all(copies, "slice plan")) {
    for (int64_t first = 0; first < table.numel(); first += fields) {
      const int64_t* row = table.const_data_ptr<int64_t>() + first;
      addresses.push_back({rank, held.at(static_cast<size_t>(row[0])), row[1], row[2], row[3] != 0});
    }
    ++rank;
  }
  return addresses;
}

std::optional<std::string> find_coverage_fault(std::vector<SliceAddress> addresses, const std::vector<size_t>& held,
                                               const Parameters& parameters) {
  const auto fault = [&](size_t parameter, int64_t element, const char* what) {
    return "element " + std::to_string(element) + " of " + util::quote(parameters[parameter].name()) + what;
  };
  std::ranges::sort(addresses, {}, [](const SliceAddress& a) { return std::tuple(a.rank, a.parameter, a.offset); });
  const auto twice = std::ranges::adjacent_find(addresses, [](const SliceAddress& a, const SliceAddress& b) {
    return a.rank == b.rank && a.parameter == b.parameter && b.offset < a.offset + a.count;
  });
  if (twice != addresses.end()) return fault(twice->parameter, (twice + 1)->offset, " is claimed twice by one rank");

  std::ranges::sort(addresses, {}, &SliceAddress::offset);
  std::vector<int64_t> covered(parameters.size_with_frozen());
  for (const SliceAddress& address : addresses) {
    int64_t& end = covered[address.parameter];
    if (!address.is_primary || address.offset > end) continue;
    if (address.offset < end) return fault(address.parameter, address.offset, " is primary on more than one rank");
    end += address.count;
  }
  for (const size_t index : held) {
    if (covered[index] < parameters[index].count()) return fault(index, covered[index], " is primary on no rank");
  }
  return std::nullopt;
}

}  // namespace drawbar::engine
