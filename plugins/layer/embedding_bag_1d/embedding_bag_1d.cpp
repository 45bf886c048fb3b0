// An EmbeddingBag whose table is sharded by columns over the group. All members pass the same indices.
//   bag  (this rank's columns of the table, indices, offsets or none, fp32 weights or none) -> [bags, all columns]
#include <cmath>

#include "bags.hpp"
#include "simd/grouping.hpp"

namespace drawbar::bag {
namespace {

using sdk::Call;
using sdk::Tensor;

enum Input : uint8_t { table_input, indices_input, offsets_input, weights_input };

template <class T>
T& at(std::span<T> list, int64_t index) {
  return list[static_cast<size_t>(index)];
}

drawbar_matrix columns_of(drawbar_matrix whole, int64_t first, int64_t width) {
  if (whole.rows > 0) whole.buffer = drawbar_subrange(whole.buffer, first, whole.buffer.count - first);
  return {whole.buffer, whole.rows, width, whole.stride};
}

class ColumnBag {
 public:
  static constexpr sdk::About about{"embedding_bag_1d", DRAWBAR_VERSION, "an EmbeddingBag that is cut by columns",
                                    DRAWBAR_TAKES_CUDA};
  static constexpr std::array options{
      sdk::integer("embedding_dim", sdk::required, "[1, inf)", "columns on all ranks together"),
      sdk::option("mode", DRAWBAR_OPTION_TEXT, "\"mean\"", "sum|mean|max", "what a bag makes of its rows"),
      sdk::flag("sparse", false, "give the table's gradient as rows and values"),
      sdk::flag("include_last_offset", false, "the offsets end with the end of the last bag"),
      sdk::integer("padding_idx", sdk::unset, "[0, inf)", "a row that bags leave out"),
  };

  explicit ColumnBag(const sdk::Setup& setup)
      : host_(setup.host),
        columns_(setup.options.integer("embedding_dim")),
        mode_(setup.options.text("mode")),
        is_sparse_(setup.options.flag("sparse")),
        bag_options_{.padding = static_cast<int64_t>(setup.options.number_or("padding_idx", -1)),
                     .has_last_offset = setup.options.flag("include_last_offset")} {}

 private:
  // Returns the first column of a rank's shard. If the columns do not divide evenly, the first ranks get one more.
  int64_t first_column(const Call& call, int rank) const {
    return (rank * (columns_ / call.size())) + std::min<int64_t>(rank, columns_ % call.size());
  }
  int64_t width_of(const Call& call, int rank) const { return first_column(call, rank + 1) - first_column(call, rank); }

  // Returns the weight of each row in each bag: its per-sample weight, 1 / bag size for the mean, or else 1.
  std::vector<float> factors_of(const Bags& bags, Tensor weights) const {
    std::vector<float> factors(bags.rows.size(), 1);
    const std::span<const float> given = weights ? weights.values<float>() : std::span<float>();
    for (size_t i = 0; i < factors.size() && (weights || mode_ == "mean"); ++i) {
      const auto bag = static_cast<size_t>(bags.bag_of_row[i]);
      factors[i] =
          weights ? at(given, bags.positions[i]) : 1 / static_cast<float>(bags.starts[bag + 1] - bags.starts[bag]);
    }
    return factors;
  }

  // Copies the listed rows, or all if `rows` is null, to host memory in fp32.
  std::span<const float> read_rows(const Call& call, const drawbar_matrix& matrix, int64_t count,
                                   const int64_t* rows) const {
    const Tensor copy = call.make(DRAWBAR_FP32, sdk::host_memory, {count, matrix.width});
    sdk::mix_rows(*host_, copy.matrix(), matrix, nullptr, rows);
    return copy.values<float>();
  }

  // Returns, for each element of the result, which of the bags' rows it came from, or -1.
  Tensor take_maxima(const Call& call, const Bags& bags, const drawbar_matrix& table,
                     const drawbar_matrix& result) const {
    const std::span<const float> terms = read_rows(call, table, std::ssize(bags.rows), bags.rows.data());
    const Tensor argmax = call.make(DRAWBAR_INT64, sdk::host_memory, {bags.count(), table.width});
    const Tensor maxima = call.make(DRAWBAR_FP32, sdk::host_memory, {bags.count(), table.width});
    std::ranges::fill(argmax.values<int64_t>(), -1);
    std::ranges::fill(maxima.values<float>(), 0);
    for (int64_t term = 0; const int64_t bag : bags.bag_of_row) {
      int64_t* max_row = argmax.values<int64_t>().data() + (bag * table.width);
      float* best = maxima.values<float>().data() + (bag * table.width);
      for (int64_t column = 0; column < table.width; ++column) {
        const float value = at(terms, (term * table.width) + column);
        if (max_row[column] >= 0 && !(value > best[column])) continue;
        best[column] = value;
        max_row[column] = term;
      }
      ++term;
    }
    sdk::mix_rows(*host_, result, maxima.matrix());
    return argmax;
  }

  // All-gathers the ranks' columns. `own` is padded to the widest shard, since an all-gather takes equal parts.
  Tensor join_columns(const Call& call, Tensor own) const {
    if (call.size() == 1) return own;
    const int64_t bags = own.matrix().rows;
    const Tensor parts = call.make_like(own, {call.size() * bags, own.matrix().width});
    const drawbar_collective gather = drawbar_describe(DRAWBAR_ALL_GATHER, "bag columns", own.buffer(), parts.buffer());
    call.exchange({&gather, 1});
    const Tensor whole = call.make_like(own, {bags, columns_});
    for (int rank = 0; rank < call.size(); ++rank) {
      const drawbar_matrix part{drawbar_subrange(parts.buffer(), rank * own.count(), own.count()), bags,
                                width_of(call, rank), own.matrix().width};
      sdk::mix_rows(*host_, columns_of(whole.matrix(), first_column(call, rank), part.width), part);
    }
    return whole;
  }

  void forward(const Call& call) const {
    const Tensor table = call.input(table_input);
    const Tensor weights = call.input(weights_input);
    sdk::require(table.matrix().width == width_of(call, call.rank()),
                 "the table has not this rank's share of the columns");
    sdk::require(!weights || (mode_ == "sum" && std::ranges::equal(weights.shape(), call.input(indices_input).shape())),
                 "per-sample weights need the mode sum, and the shape of the indices");
    BagOptions bag_options = bag_options_;
    bag_options.table_rows = table.matrix().rows;
    const Bags bags = read_bags(call.input(indices_input), call.input(offsets_input), bag_options);

    const Tensor own = call.make_like(table, {bags.count(), width_of(call, 0)});
    const drawbar_matrix result = columns_of(own.matrix(), 0, table.matrix().width);
    call.keep({call.make_from(bags.rows), call.make_from(bags.bag_of_row)});
    if (mode_ == "max") {
      call.keep({take_maxima(call, bags, table.matrix(), result)});
    } else {
      const std::vector<float> factors = factors_of(bags, weights);
      sdk::mix_rows(*host_, result, table.matrix(), bags.starts.data(), bags.rows.data(), factors.data());
      call.keep({call.make_from(factors)});
    }
    if (weights) call.keep({call.make_from(bags.positions), table});
    call.give(0, join_columns(call, own));
  }

  // The backward of the mode max: one row for each of the bags' rows, with the gradient in the columns where it was the
  // maximum.
  Tensor scatter_to_argmax(const Call& call, const drawbar_matrix& gradient, Tensor argmax, int64_t terms) const {
    const Tensor spread = call.make(DRAWBAR_FP32, sdk::host_memory, {terms, gradient.width});
    const std::span<float> values = spread.values<float>();
    std::ranges::fill(values, 0);
    const std::span<const float> gradient_values = read_rows(call, gradient, gradient.rows, nullptr);
    for (int64_t i = 0; const int64_t max_row : argmax.values<int64_t>()) {
      if (max_row >= 0) at(values, (max_row * gradient.width) + (i % gradient.width)) = at(gradient_values, i);
      ++i;
    }
    return spread;
  }

  void give_table_gradient(const Call& call, const drawbar_matrix& gradient) const {
    const Tensor table = call.input(table_input);
    simd::Grouping by_row = simd::group_by_key(call.kept(0).values<int64_t>());
    if (!is_sparse_) {
      // A dense gradient has every row, so the unused ones get empty sums.
      std::vector<int64_t> starts;
      by_row.keys.push_back(table.shape()[0]);
      for (size_t i = 0; i < by_row.keys.size(); ++i)
        starts.resize(static_cast<size_t>(by_row.keys[i]) + 1, by_row.starts[i]);
      by_row.starts = std::move(starts);
    }
    const Tensor values = call.make_like(table, {std::ssize(by_row.starts) - 1, gradient.width});
    if (mode_ == "max") {
      const Tensor spread = scatter_to_argmax(call, gradient, call.kept(2), call.kept(0).count());
      sdk::mix_rows(*host_, values.matrix(), spread.matrix(), by_row.starts.data(), by_row.places.data());
    } else {
      const std::span<const int64_t> bag_of_row = call.kept(1).values<int64_t>();
      const std::span<const float> all_factors = call.kept(2).values<float>();
      std::vector<float> factors;
      for (int64_t& position : by_row.places) {
        factors.push_back(at(all_factors, position));
        position = at(bag_of_row, position);
      }
      sdk::mix_rows(*host_, values.matrix(), gradient, by_row.starts.data(), by_row.places.data(), factors.data());
    }
    call.give(table_input, values, is_sparse_ ? call.make_from(by_row.keys) : Tensor());
  }

  // A per-sample weight acts on all columns, so its gradient is summed over the ranks.
  void give_weight_gradient(const Call& call, const drawbar_matrix& gradient) const {
    std::vector<float> products(static_cast<size_t>(call.kept(0).count()));
    sdk::multiply_rows(*host_, gradient, call.kept(1).values<int64_t>().data(), call.kept(4).matrix(),
                       call.kept(0).values<int64_t>().data(), products);
    const Tensor weights = call.input(weights_input);
    const Tensor gradient_values = call.make_like(weights, {weights.shape().begin(), weights.shape().end()});
    std::ranges::fill(gradient_values.values<float>(), 0);
    for (size_t i = 0; const int64_t position : call.kept(3).values<int64_t>())
      at(gradient_values.values<float>(), position) = products[i++];
    const drawbar_collective sum =
        drawbar_describe(DRAWBAR_ALL_REDUCE, "bag weights, backward", {}, gradient_values.buffer());
    call.exchange({&sum, 1});
    call.give(weights_input, gradient_values);
  }

  // Every rank has the gradient of all columns, and takes its own.
  void backward(const Call& call) const {
    const drawbar_matrix gradient =
        columns_of(call.gradient(0).matrix(), first_column(call, call.rank()), width_of(call, call.rank()));
    if (call.input(table_input).needs_gradient()) give_table_gradient(call, gradient);
    if (call.input(weights_input).needs_gradient()) give_weight_gradient(call, gradient);
  }

  void sample(const Call& call) const {
    call.give(table_input, call.make_random({5, columns_}));
    call.give(indices_input, call.make_from<int64_t>({1, 2, 4, 1, 0, 3, 2}));
    call.give(offsets_input, call.make_from<int64_t>({0, 3, 3, 7}));
    if (mode_ == "sum") call.give(weights_input, call.make_random({7}));
  }

  const drawbar_host* host_;
  int64_t columns_;
  std::string mode_;
  bool is_sparse_;
  BagOptions bag_options_;

 public:
  static constexpr std::array operations{
      sdk::operation<ColumnBag, &ColumnBag::forward, &ColumnBag::backward, &ColumnBag::sample>("bag")};
};

}  // namespace
}  // namespace drawbar::bag

DRAWBAR_EXPORT(drawbar::sdk::layer<drawbar::bag::ColumnBag>)
