// The running Caputo history sum and its adjoint, at a cost per step that does not grow.
//
// Each column (one scalar sequence) is independent, so nothing here needs a barrier: a team member
// calls these functions for the packs of columns that it owns.
#pragma once

#include "core/history_tables.h"

namespace fdefast {

// Zeroes the doubles that accumulate() keeps for one pack.
template <class T>
FDE_DEVICE void clear_totals(double* totals) {
  for (int i = 0; i < kLanes<T>; i += kLanes<double>) store(totals + i, Pack<double>{});
}

// Sums under the rules First .. First + Rules - 1 at once. With Adjoint, it runs backward in time.
template <class T, int First, int Rules, bool Adjoint>
class History {
 public:
  using V = Pack<T>;
  using Tables = HistoryTables<T>;

  // Columns are stored in groups: one vector on the CPU, one coalesced row on the GPU.
  static constexpr int kGroup = Team::kOnGpu ? 32 : kLanes<T>;

  FDE_INLINE static int64_t bytes(const Tables& tables, int64_t columns) {
    return ceil_div(columns, kGroup) * group_bytes(tables);
  }

  // The pack of columns from `column` on, in `memory` of bytes(tables, columns).
  FDE_DEVICE History(const Tables& tables, uint8_t* memory, int64_t column) : tables_(tables) {
    uint8_t* group = memory + uint64_t(column) / kGroup * group_bytes(tables);
    const int lane = Team::kOnGpu ? uint64_t(column) % kGroup : 0;
    wide_ = reinterpret_cast<double*>(group) + lane;
    rows_ = reinterpret_cast<T*>(group + wide_rows(tables) * kGroup * sizeof(double)) + lane;
  }

  // Forgets everything. order_of(lane) is the index of that column's order in the tables.
  template <class F>
  FDE_DEVICE void reset(F order_of) const {
    for (int row = 0; row < wide_rows(tables_); ++row) clear_totals<T>(wide_ + row * kGroup);
    for (int row = 0; row < kWeights; ++row) store(at(row), V{});
    if (tables_.orders == 1) return;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const T* weights = tables_.weights + order_of(lane) * tables_.per_order();
      for (int i = 0; i < tables_.per_order(); ++i) at(kWeights + i)[lane] = weights[i];
    }
  }

  // The weight of x_{n+1} in the integral at step n + 1, or its derivative in the order.
  FDE_DEVICE V newest(int rule, bool slope = false) const {
    const int index = (slope * kRules + rule) * tables_.row() + Tables::kNewest;
    return tables_.orders == 1 ? weight<false>(index) : weight<true>(index);
  }

  // Takes x_n, for n = 0, 1, ...; gives each rule's integral at step n + 1, less its newest term.
  FDE_DEVICE void push(int64_t n, V x, V (&sums)[Rules]) const {
    static_assert(!Adjoint);
    const V in[] = {x};
    if (n == 0) store(at(kFirstSample), x);
    advance(uint64_t(n) % kBlock, uint64_t(n) / kBlock, in, sums);
    add_up(sums);
  }

  // Takes the gradients of what push(n) gave, for n = steps - 1, ..., 0. Gives the gradient of x_n,
  // and the same sum with differentiated weights: times x_n, its share of the order's gradient.
  FDE_DEVICE void pull(int64_t n, const V (&gradients)[Rules], V (&sums)[2]) const {
    static_assert(Adjoint);
    V in[Rules];
    FDE_UNROLL
    for (int rule = 0; rule < Rules; ++rule) in[rule] = gradients[rule];
    add_up(in);
    advance(kBlock - 1 - uint64_t(n) % kBlock, 0, in, sums);
    if (kHasStart && n == 0) add_start(sums);
  }

 private:
  // Forward, one sample feeds every rule. Backward, every rule feeds a gradient and its d/da.
  static constexpr int kIn = Adjoint ? Rules : 1, kOut = Adjoint ? 2 : Rules;
  static constexpr bool kHasStart = First <= kTrapezoid && kTrapezoid < First + Rules;
  // Rows: this block's inputs, what earlier blocks add to its outputs, x_0, a column's own weights.
  static constexpr int kRecent = 0, kFar = kIn * kBlock, kFirstSample = kFar + kOut * kBlock,
                       kWeights = kFirstSample + 1;

  // The modes are double: they add up a million small terms, and decay by less than float resolves.
  FDE_INLINE static int wide_rows(const Tables& tables) { return kIn * tables.modes + Rules; }
  FDE_INLINE static int64_t group_bytes(const Tables& tables) {
    const int rows = kWeights + (tables.orders > 1 ? tables.per_order() : 0);
    return kGroup * (wide_rows(tables) * sizeof(double) + rows * sizeof(T));
  }

  FDE_DEVICE T* at(int row) const { return rows_ + row * kGroup; }
  FDE_DEVICE double* mode(int in, int q) const { return wide_ + (in * tables_.modes + q) * kGroup; }
  FDE_DEVICE int table_row(int out, int in) const {
    return (Adjoint ? out * kRules + First + in : First + out) * tables_.row();
  }
  template <bool PerColumn>
  FDE_DEVICE V weight(int index) const {
    return PerColumn ? load(at(kWeights + index)) : splat(tables_.weights[index]);
  }

  // Running totals, in the columns whose tables hold differences of weights.
  FDE_DEVICE void add_up(V (&terms)[Rules]) const {
    const auto grows = newest(kRectangle) != 0;
    if (tables_.orders == 1 ? tables_.weights[Tables::kNewest] == 0 : !any(grows)) return;
    FDE_UNROLL
    for (int rule = 0; rule < Rules; ++rule) {
      terms[rule] = select(grows, accumulate(mode(kIn, rule), 1, terms[rule]), terms[rule]);
    }
  }

  FDE_DEVICE void advance(int phase, int64_t block, const V (&in)[kIn], V (&out)[kOut]) const {
    if (tables_.orders == 1) {
      if (phase == 0) begin_block<false>(*this, block);
      sum_block<false>(phase, in, out);
    } else {
      if (phase == 0) begin_block<true>(*this, block);
      sum_block<true>(phase, in, out);
    }
  }

  template <bool PerColumn>
  FDE_DEVICE void sum_block(int phase, const V (&in)[kIn], V (&out)[kOut]) const {
    V sums[kOut][kIn] = {};
    FDE_UNROLL
    for (int o = 0; o < kOut; ++o) out[o] = load(at(kFar + o * kBlock + phase));
    // A GPU thread waits for each load that it uses, so it first asks for several.
    constexpr int kAtOnce = Team::kOnGpu ? 8 : 1;
    FDE_UNROLL_BY(2)
    for (int first = 0; first < phase; first += kAtOnce) {
      V x[kAtOnce][kIn];
      FDE_UNROLL
      for (int k = 0; k < kAtOnce * kIn; ++k) {
        const int j = first + k / kIn;
        x[k / kIn][k % kIn] = j < phase ? load(at(kRecent + k % kIn * kBlock + j)) : V{};
      }
      FDE_UNROLL
      for (int k = 0; k < kAtOnce * kIn; ++k) {
        const int i = k % kIn, lag = greater(phase - first - k / kIn, 1);
        FDE_UNROLL
        for (int o = 0; o < kOut; ++o)
          sums[o][i] += weight<PerColumn>(table_row(o, i) + lag) * x[k / kIn][i];
      }
    }
    FDE_UNROLL
    for (int o = 0; o < kOut; ++o) {
      FDE_UNROLL
      for (int i = 0; i < kIn; ++i)
        out[o] += sums[o][i] + weight<PerColumn>(table_row(o, i)) * in[i];
    }
    FDE_UNROLL
    for (int i = 0; i < kIn; ++i) store(at(kRecent + i * kBlock + phase), in[i]);
  }

  // Adds one input's finished block to its modes, and calls use(q, mode).
  template <class F>
  FDE_DEVICE void fold(int in, F use) const {
    V recent[kBlock];
    FDE_UNROLL
    for (int j = 0; j < kBlock; ++j) recent[j] = load(at(kRecent + in * kBlock + j));
    const int modes = tables_.modes;
    const T* powers = tables_.powers;
    const double* decay = tables_.rates + modes;
    for (int q = 0; Team::kOnGpu && q < modes; ++q) prefetch(mode(in, q));
    for (int q = 0; q < modes; ++q, powers += kBlock + 1) {
      V even{}, odd{};
      FDE_UNROLL
      for (int j = 0; j < kBlock; j += 2) {
        even += powers[kBlock - 1 - j] * recent[j];
        odd += powers[kBlock - 2 - j] * recent[j + 1];
      }
      use(q, accumulate(mode(in, q), decay[q], even + odd));
    }
  }

  // Works out what everything before a block adds to each of its outputs.
  template <bool PerColumn>
  FDE_OUTLINE static void begin_block(const History self, int64_t block) {
    const Tables& tables = self.tables_;
    const T* fading = tables.fading(block);
    const V first_sample = load(self.at(kFirstSample));
    V amplitudes[kOut][Tables::kMostModes];
    FDE_UNROLL
    for (int i = 0; i < kIn; ++i) {
      self.fold(i, [&](int q, V mode) {
        FDE_UNROLL
        for (int o = 0; o < kOut; ++o) {
          const int row = self.table_row(o, i) + q;
          V amplitude = self.template weight<PerColumn>(row + Tables::kGains) * mode;
          if (!Adjoint && First + o == kTrapezoid) {
            amplitude += self.template weight<PerColumn>(row + tables.start_gains()) *
                         (fading[q] * first_sample);
          }
          amplitudes[o][q] = i == 0 ? amplitude : amplitudes[o][q] + amplitude;
        }
      });
    }
    constexpr int kTile = kBlock / 2;  // this many sums stay in registers
    for (int o = 0; o < kOut; ++o) {
      for (int first = 0; first < kBlock; first += kTile) {
        V far[kTile] = {};
        const T* powers = tables.powers + first + 1;
        for (int q = 0; q < tables.modes; ++q, powers += kBlock + 1) {
          FDE_UNROLL
          for (int j = 0; j < kTile; ++j) far[j] += powers[j] * amplitudes[o][q];
        }
        FDE_UNROLL
        for (int j = 0; j < kTile; ++j) store(self.at(kFar + o * kBlock + first + j), far[j]);
      }
    }
  }

  // x_0 has a weight of its own in every trapezoid sum.
  FDE_DEVICE void add_start(V (&out)[2]) const {
    constexpr int kInput = kTrapezoid - First;
    fold(kInput, [&](int q, V mode) {
      const V amplitude = mode * tables_.powers[q * (kBlock + 1) + 1];
      FDE_UNROLL
      for (int o = 0; o < 2; ++o) {
        const int index = table_row(o, kInput) + tables_.start_gains() + q;
        out[o] += amplitude * (tables_.orders == 1 ? weight<false>(index) : weight<true>(index));
      }
    });
  }

  const Tables& tables_;
  double* wide_;
  T* rows_;
};

}  // namespace fdefast
