// Runs a recorded f, or its reverse, on one tile of trajectories.
//
// A program is a list of instructions over a file of registers. A register of width w holds
// [w][tile] numbers, so lanes run along trajectories in a wide tile and along the state in a tile
// of one. fdefast/_kernels/assembly.py writes the programs and mirrors Op and Instruction.
#pragma once

#include "linear_algebra.h"

namespace fdefast {

enum class Op : int32_t {
  kGather,  // out[i] = the sum of the slots that a sparse table lists for i
  kLinear,  // out = matrix a + bias, for each of `groups` vectors
  kOuter,   // the gradient at `out` += a b^T, summed over groups, trajectories and evaluations
  // The others work element by element.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kLess,
  kLessEqual,
  kEqual,
  kWhere,
  kFloor,
  kAbs,
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSin,
  kCos,
  kErf,
  kRelu,
  kTanh,
  kSigmoid,
  kElu,
  // b times a slope, from the function's result a
  kReluSlope,
  kTanhSlope,
  kSigmoidSlope,
  kEluSlope,
  // Python's % and //
  kRemainder,
  kFloorDivide,
  kSingle,  // rounds to float
  kLog2,
  kLog10,
  // E_{b,c}(a), then its derivatives in a, b and c. On the CPU only: a GPU kernel that could reach
  // these would need all the registers, whatever its program.
  kMittagLeffler,
  kMittagLefflerByZ,
  kMittagLefflerByAlpha,
  kMittagLefflerByBeta,
};

struct alignas(16) Instruction {
  Op op;
  int32_t out, a, b, c;
  int32_t size;     // of out, in numbers; for the matrix ops, the rows
  int32_t uniform;  // bit k: operand k is one number, repeated through its first pack
  int32_t barrier;  // whether the next instruction reads across team members
  int32_t columns, groups;
  int32_t table;   // kGather: in the code. kLinear: in the matrices. kOuter: in the stash
  int32_t stride;  // of the matrix; of a's rows in the stash
  int32_t bias;    // in the matrices; in the gradients, or -1
  int32_t lanes;   // kLinear: as in MatrixVector. kOuter: if not 0, it sums lane by lane
  int32_t second_table, second_stride;  // of b's rows in the stash
};

// Runs one of the Mittag-Leffler ops; in cpu/mittag_leffler_op.cpp.
template <class T>
void run_mittag_leffler(const Team& team, const Instruction& in, T* registers);

template <class T>
struct Machine {
  using V = Pack<T>;

  const int32_t* code;  // the instructions, then their tables
  int instructions, tile;
  T* registers;
  const T* matrices;
  // Outer products wait in the stash, so that many become one matrix product.
  T* stash;
  double* gradients;

  // `waiting` evaluations are in the stash already; it should alternate between even and odd even
  // where there is none. If negative, outer products are left out. Begins and ends with a barrier.
  FDE_OUTLINE_ON_CPU static void run(const Machine& self, const Team& team, int waiting) {
    const Instruction* next = reinterpret_cast<const Instruction*>(self.code);
    team.sync();
    for (const Instruction* end = next + self.instructions; next < end; ++next) {
      self.execute(team, *next, waiting);
      if (next->barrier) team.sync();
    }
  }

  // Adds the stash to the gradients. Without `everything`, sums kept lane by lane may go on.
  FDE_OUTLINE static void flush(const Machine self, const Team team, int waiting,
                                bool everything = true) {
    const Instruction* next = reinterpret_cast<const Instruction*>(self.code);
    for (const Instruction* end = next + self.instructions; next < end; ++next) {
      if (next->op != Op::kOuter) continue;
      if (next->lanes) {
        if (everything) self.flush_lanes(team, *next);
        continue;
      }
      const int depth = waiting * self.tile * next->groups;
      const int rows = next->size, columns = next->columns, stride = next->stride;
      const T* left = self.stash + next->table;
      double* total = self.gradients + next->out;
      multiply(team, Panels<T>{left, kPanel, stride}, self.stash + next->second_table,
               next->second_stride, rows, columns, depth, [&](int i, int j, V sum) {
                 add_to(total + int64_t(i) * columns + j, sum, columns - j);
               });
      if (next->bias >= 0) {
        team.each<T>(rows, [&](int i) {
          V sum{};
          for (int k = 0; k < depth; ++k) sum += load(left + k * stride + i);
          add_to(self.gradients + next->bias + i, sum, rows - i);
        });
      }
      team.sync();
    }
  }

 private:
  // Lanes past `count` add zero to whatever follows; the gradients end in a spare pack.
  FDE_DEVICE static void add_to(double* totals, V terms, int count) {
    accumulate(totals, 1, first_lanes(terms, count));
  }

  template <class F>
  FDE_OUTLINE_ON_CPU void map(const Team& team, const Instruction& in, F function) const {
    T* out = registers + in.out;
    const T *a = registers + in.a, *b = registers + in.b, *c = registers + in.c;
    const int a_mask = (in.uniform & 1) - 1, b_mask = (in.uniform >> 1 & 1) - 1,
              c_mask = (in.uniform >> 2) - 1;
    team.each<T>(in.size, [&](int i) {
      if constexpr (std::is_invocable_v<F, V>) {
        store(out + i, function(load(a + i)));
      } else if constexpr (std::is_invocable_v<F, V, V>) {
        store(out + i, function(load(a + (i & a_mask)), load(b + (i & b_mask))));
      } else {
        store(out + i,
              function(load(a + (i & a_mask)), load(b + (i & b_mask)), load(c + (i & c_mask))));
      }
    });
  }

  FDE_DEVICE void execute(const Team& team, const Instruction& in, int waiting) const {
    const V zero{}, one = splat(T(1));
    auto apply = [&](auto function) { map(team, in, function); };
    switch (in.op) {
      case Op::kGather:
        return gather(team, in);
      case Op::kLinear:
        return tile == 1 ? linear_of_one(team, in, waiting & 1) : linear(team, in);
      case Op::kOuter:
        if (waiting < 0) return;
        if (in.lanes) return outer_by_lanes(team, in);

        put_aside(team, stash + in.table, in.stride, registers + in.a, in.size, in.groups, waiting);
        return put_aside(team, stash + in.second_table, in.second_stride, registers + in.b,
                         in.columns, in.groups, waiting);
      case Op::kAdd:
        return apply([](V a, V b) { return a + b; });
      case Op::kSubtract:
        return apply([](V a, V b) { return a - b; });
      case Op::kMultiply:
        return apply([](V a, V b) { return a * b; });
      case Op::kDivide:
        return apply([](V a, V b) { return a / b; });
      case Op::kPower:
        return apply([](V a, V b) { return math::pow(a, b); });
      case Op::kLess:
        return apply([=](V a, V b) { return select(a < b, one, zero); });
      case Op::kLessEqual:
        return apply([=](V a, V b) { return select(a <= b, one, zero); });
      case Op::kEqual:
        return apply([=](V a, V b) { return select(a == b, one, zero); });
      case Op::kWhere:
        return apply([](V a, V b, V c) { return select(a != 0, b, c); });
      case Op::kFloor:
        return apply([](V a) { return math::floor(a); });
      case Op::kAbs:
        return apply([](V a) { return math::abs(a); });
      case Op::kSqrt:
        return apply([](V a) { return math::sqrt(a); });
      case Op::kExp:
        return apply([](V a) { return math::exp(a); });
      case Op::kExpm1:
        return apply([](V a) { return math::expm1(a); });
      case Op::kLog:
        return apply([](V a) { return math::log(a); });
      case Op::kLog1p:
        return apply([](V a) { return math::log1p(a); });
      case Op::kSin:
        return apply([](V a) { return math::sin(a); });
      case Op::kCos:
        return apply([](V a) { return math::cos(a); });
      case Op::kErf:
        return apply([](V a) { return math::erf(a); });
      case Op::kRelu:
        return apply([=](V a) { return select(a < 0, zero, a); });
      case Op::kTanh:
        return apply([](V a) { return math::tanh(a); });
      case Op::kSigmoid:
        return apply([](V a) { return 1 / (1 + math::exp(-a)); });
      case Op::kElu:
        return apply([=](V a) { return select(a > 0, a, math::expm1(lesser(a, zero))); });
      case Op::kReluSlope:
        return apply([=](V a, V b) { return select(a <= 0, zero, b); });
      case Op::kTanhSlope:
        return apply([](V a, V b) { return b * (1 - a * a); });
      case Op::kSigmoidSlope:
        return apply([](V a, V b) { return b * a * (1 - a); });
      case Op::kEluSlope:
        return apply([](V a, V b) { return select(a > 0, b, b * (a + 1)); });
      case Op::kRemainder:
      case Op::kFloorDivide:
        return apply(
            [&](V a, V b) { return divide_with_remainder(a, b, in.op == Op::kRemainder); });
      case Op::kSingle:
        return apply([](V a) { return math::single(a); });
      case Op::kLog2:
        return apply([](V a) { return math::log2(a); });
      case Op::kLog10:
        return apply([](V a) { return math::log10(a); });
      case Op::kMittagLeffler:
      case Op::kMittagLefflerByZ:
      case Op::kMittagLefflerByAlpha:
      case Op::kMittagLefflerByBeta:
        if constexpr (!Team::kOnGpu) run_mittag_leffler(team, in, registers);
        return;
    }
  }

  // The exact remainder, with b's sign, or the whole quotient that goes with it. floor(a / b) would
  // not do: 1 / 0.1 rounds to 10, though 0.1 goes into 1 only nine times.
  FDE_OUTLINE static V divide_with_remainder(V a, V b, bool gives_remainder) {
    const V rest = math::fmod(a, b);
    const auto wraps = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0));
    if (gives_remainder) return select(wraps, rest + b, rest);
    const V quotient = (a - rest) / b - select(wraps, splat(T(1)), V{});
    const V whole = math::floor(quotient);
    return select(b == 0, a / b, select(quotient - whole > T(0.5), whole + 1, whole));
  }

  // The table has, for each slot, where its terms start and for how many slots they then run on in
  // step; the terms follow.
  FDE_OUTLINE_ON_CPU void gather(const Team& team, const Instruction& in) const {
    const int32_t *starts = code + in.table, *runs = starts + in.columns + 1;
    T* out = registers + in.out;
    auto sum = [&](int slot, int row) {
      V total{};
      for (int k = starts[slot]; k < starts[slot + 1]; ++k)
        total += load(registers + code[k] + row);
      return total;
    };
    if (Team::kOnGpu || tile > 1) {
      const int shift = log2_of(tile);
      team.each<T>(in.size, [&](int i) { store(out + i, sum(i >> shift, i & (tile - 1))); });
    } else {
      // A pack of which only the run counts; the next run overwrites the rest.
      for (int slot = 0; slot < in.size; slot += lesser(runs[slot], kLanes<T>)) {
        store(out + slot, sum(slot, 0));
      }
    }
  }

  FDE_DEVICE void linear_of_one(const Team& team, const Instruction& in, bool backward) const {
    MatrixVector<T> product{registers + in.out,
                            matrices + in.table,
                            registers + in.a,
                            matrices + in.bias,
                            in.size,
                            in.columns,
                            in.stride,
                            in.lanes,
                            backward};
    for (int group = 0; group < in.groups; ++group, product.y += in.size, product.x += in.columns) {
      multiply(team, product);
    }
  }

  FDE_OUTLINE_ON_CPU void linear(const Team& team, const Instruction& in) const {
    const T *matrix = matrices + in.table, *bias = matrices + in.bias;
    const int rows = in.size, columns = in.columns, width = tile;
    for (int group = 0; group < in.groups; ++group) {
      T* out = registers + in.out + group * rows * width;
      multiply(team, Panels<T>{matrix, in.stride, kPanel},
               registers + in.a + group * columns * width, width, rows, width, columns,
               [=](int i, int j, V sum) { store(out + i * width + j, sum + bias[i]); });
    }
  }

  // A small matrix would leave most lanes of a matrix product idle. Its stash is instead a running
  // sum, [rows][columns + 1][lanes] with the bias last, over a tile of 2^k times `lanes`.
  FDE_OUTLINE_ON_CPU void outer_by_lanes(const Team& team, const Instruction& in) const {
    const int rows = in.size, columns = in.columns, lanes = in.lanes, width = tile,
              second = width > lanes ? lanes : 0;
    for (int part = 0; part < in.groups * width; part += lanes + second) {
      const int group = part >> log2_of(width), first = part & (width - 1);
      team.each<T>(lanes, [&](int lane) {
        const T* left = registers + in.a + group * rows * width + first + lane;
        const T* const first_right = registers + in.b + group * columns * width + first + lane;
        T* sum = stash + in.table + lane;
        for (int i = 0; i < rows; ++i, left += width, sum += lanes) {
          const V low = load(left), high = second ? load(left + second) : V{};
          const T* right = first_right;
          for (int j = 0; j < columns; ++j, right += width, sum += lanes) {
            store(sum, load(sum) + low * load(right) + high * load(right + second));
          }
          store(sum, load(sum) + low + high);
        }
      });
    }
  }

  FDE_DEVICE void flush_lanes(const Team& team, const Instruction& in) const {
    for (int entry = team.rank; entry < in.size * (in.columns + 1); entry += team.size) {
      T* sums = stash + in.table + entry * in.lanes;
      double total = 0;
      for (int lane = 0; lane < in.lanes; lane += kLanes<T>) {
        total += sum_lanes(load(sums + lane));
        store(sums + lane, V{});
      }
      const int i = entry / (in.columns + 1), j = entry % (in.columns + 1);
      if (j < in.columns) gradients[in.out + i * in.columns + j] += total;
      if (j == in.columns && in.bias >= 0) gradients[in.bias + i] += total;
    }
    team.sync();
  }

  FDE_DEVICE void put_aside(const Team& team, T* rows, int stride, const T* from, int width,
                            int groups, int waiting) const {
    T* to = rows + waiting * groups * tile * stride;
    for (int group = 0; group < groups; ++group, to += tile * stride, from += tile * width) {
      if (tile == 1) {
        team.each<T>(width, [&](int i) { store(to + i, load(from + i)); });
      } else {
        transpose(team, to, stride, from, tile, width, tile);
      }
    }
  }
};

}  // namespace fdefast
