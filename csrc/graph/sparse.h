// Sparse matrices in compressed rows: how they are made, and their products with rows of features.
#pragma once

#include <algorithm>
#include <limits>

#include "team.h"

namespace fdefast {

// Sorts the edges by target, keeping their order within each. An absent list counts 0, 1, 2, ...
// The other kernels trust what this one makes, so it refuses any index that is out of range.
template <class T>
struct CompressRows {
  int64_t rows, columns, edges;
  const int64_t *targets, *sources;
  int32_t *starts, *sorted_sources, *order;

  explicit CompressRows(Call& call)
      : rows(call.integer("rows")),
        columns(call.integer("columns")),
        edges(call.integer("edges")),
        targets(call.optional<int64_t>("targets", edges)),
        sources(call.optional<int64_t>("sources", edges)) {
    require(std::max({rows, columns, edges}) < std::numeric_limits<int32_t>::max(),
            "a graph must have fewer than 2^31 nodes and edges");
    require(are_below(targets, rows) && are_below(sources, columns),
            "f uses an index, or a sparse matrix with an index, that is out of range");
    starts = call.output<int32_t>("starts", rows + 1);
    sorted_sources = call.output<int32_t>("sources", edges);
    order = call.output<int32_t>("order", edges);
  }

  Geometry geometry(const Limits&) const { return {}; }

  void operator()(Team&) const {
    std::fill_n(starts, rows + 1, 0);
    for (int64_t e = 0; e < edges; ++e) ++starts[targets ? targets[e] : e];
    for (int64_t row = 0; row < rows; ++row) starts[row + 1] += starts[row];
    for (int64_t e = edges - 1; e >= 0; --e) {
      const int32_t place = --starts[targets ? targets[e] : e];
      sorted_sources[place] = int32_t(sources ? sources[e] : e);
      order[place] = int32_t(e);
    }
  }

 private:
  bool are_below(const int64_t* indices, int64_t limit) const {
    if (!indices) return edges <= limit;
    uint64_t largest = 0;
    for (int64_t e = 0; e < edges; ++e) largest = greater(largest, uint64_t(indices[e]));
    return edges == 0 || largest < uint64_t(limit);
  }
};

// The maximum of numbers or of packs. As in torch, a NaN in either comes through.
template <class V>
FDE_DEVICE V larger(V a, V b) {
  return (b > a) | (b != b) ? b : a;
}

// What a row of a sparse product makes of the rows of x that its entries name.
enum class Combine {
  kSum,       // with `weights` in the order of the entries
  kWithDots,  // the same, with a partner
  kByHeads,   // with `weights` as (edges, heads), where a head is `run` features
  kLargest,   // -infinity if there are none
};

// A x, for x with rows of `width` features.
template <class T>
struct SparseProduct {
  const int32_t *starts, *sources, *order;
  const T *weights, *x;
  int64_t width, run;
  // If given, each entry (i, j) adds partner[i] . x[j] to its place in `dots`. Where A is the
  // transpose of a matrix in f, and x a gradient, these are the gradients of that matrix's entries.
  const T* partner;
  double* dots;

  // Writes `count` rows of the product, from `first` on.
  template <Combine How>
  void rows(T* to, int64_t first, int count) const {
    for (int64_t end = run; end <= width; end += run) {
      for (int64_t feature = end - run; feature < end; feature += kMostPacks * kLanes<T>) {
        const int features = int(lesser<int64_t>(end - feature, kMostPacks * kLanes<T>));
        dispatch<How, kMostPacks>(to, first, count, feature, features);
      }
    }
  }

 private:
  static constexpr int kMostPacks = kVectorRegisters / 4;  // as many again hold the partner

  template <Combine How, int Packs>
  void dispatch(T* to, int64_t first, int count, int64_t feature, int features) const {
    const int last = features - (Packs - 1) * kLanes<T>;
    if constexpr (Packs > 1) {
      if (last <= 0) return dispatch<How, Packs - 1>(to, first, count, feature, features);
    }
    last == kLanes<T> ? strip<How, Packs, true>(to, first, count, feature, last)
                      : strip<How, Packs, false>(to, first, count, feature, last);
  }

  // `Packs` packs of each row, the last of which has `last` lanes.
  template <Combine How, int Packs, bool IsWhole>
  FDE_OUTLINE void strip(T* to, int64_t first, int count, int64_t feature, int last) const {
    constexpr bool kWithDots = How == Combine::kWithDots, kLargest = How == Combine::kLargest;
    const SparseProduct p = *this;  // which the stores below cannot then change
    [[maybe_unused]] const int64_t heads = p.width / p.run, head = feature / p.run;
    auto lanes = [&](int k) { return IsWhole || k < Packs - 1 ? kLanes<T> : last; };
    to += feature;
    for (int64_t row = first; row < first + count; ++row, to += p.width) {
      Pack<T> sums[Packs];
      [[maybe_unused]] Pack<T> own[Packs];
      FDE_UNROLL
      for (int k = 0; k < Packs; ++k) {
        sums[k] = splat(kLargest ? -std::numeric_limits<T>::infinity() : 0);
        if constexpr (kWithDots)
          own[k] = load(p.partner + row * p.width + feature + k * kLanes<T>, lanes(k));
      }
      for (int32_t e = p.starts[row], end = p.starts[row + 1]; e < end; ++e) {
        const T* from = p.x + p.sources[e] * p.width + feature;
        [[maybe_unused]] Pack<T> dot{};
        FDE_UNROLL
        for (int k = 0; k < Packs; ++k) {
          const Pack<T> term = load(from + k * kLanes<T>, lanes(k));
          if constexpr (kLargest) {
            sums[k] = larger(sums[k], term);
          } else {
            sums[k] += p.weights[How == Combine::kByHeads ? p.order[e] * heads + head : e] * term;
          }
          if constexpr (kWithDots) dot += own[k] * term;
        }
        if constexpr (kWithDots) p.dots[e] += sum_lanes(dot);
      }
      FDE_UNROLL
      for (int k = 0; k < Packs; ++k) store(to + k * kLanes<T>, sums[k], lanes(k));
    }
  }
};

}  // namespace fdefast
