// A program with the memory that it runs in, and the way rows of a batch enter and leave its tiles.
#pragma once

#include "core/machine.h"

namespace fdefast {

// Deals out a task's memory: shared while that lasts, then scratch.
class Arena {
 public:
  struct Place {
    int64_t offset;
    bool shared;

    template <class U>
    FDE_DEVICE U* in(const Team& team) const {
      return reinterpret_cast<U*>((shared ? team.shared : team.scratch) + offset);
    }
  };

  explicit Arena(int64_t shared_budget) : budget_(shared_budget) {}

  bool fits(int64_t bytes) const { return shared_bytes + round_up(bytes, 64) <= budget_; }
  Place take(int64_t bytes) {
    const bool shared = fits(bytes);
    int64_t& used = shared ? shared_bytes : scratch_bytes;
    const Place place{used, shared};
    used += round_up(bytes, 64);
    return place;
  }

  int64_t shared_bytes = 0, scratch_bytes = 0;

 private:
  int64_t budget_;
};

// Rows first .. first + rows - 1 of a batch, in a tile with room for `size`.
template <class T>
struct Tile {
  int64_t first;
  int rows, size;

  // Spare rows repeat the first, which keeps them finite; with `zero_spare` they are zero.
  FDE_DEVICE void read(const Team& team, T* to, const T* batch, int64_t stride, int width,
                       bool zero_spare = false) const {
    const T* from = batch + first * stride;
    if (size == 1) {
      team.each<T>(width, [&](int i) { store(to + i, load(from + i, width - i)); });
      return;
    }
    team.sync();
    transpose(team, to, size, from, stride, rows, width);
    for (int slot = team.rank; rows < size && slot < width; slot += team.size) {
      for (int row = rows; row < size; ++row) to[slot * size + row] = zero_spare ? 0 : from[slot];
    }
    team.sync();
  }

  FDE_DEVICE void write(const Team& team, T* batch, int64_t stride, const T* from,
                        int width) const {
    T* to = batch + first * stride;
    if (size == 1) {
      team.each<T>(width, [&](int i) { store(to + i, load(from + i), width - i); });
      return;
    }
    team.sync();
    transpose(team, to, stride, from, size, width, rows);
    team.sync();
  }

  // Rows of a trajectory array are too many and too far apart for the CPU to foresee.
  FDE_DEVICE void expect(const T* batch, int64_t stride, int width) const {
    for (int row = 0; !Team::kOnGpu && size > 1 && row < rows; ++row) {
      for (int i = 0; i < width; i += 64 / sizeof(T)) prefetch(batch + (first + row) * stride + i);
    }
  }

  // Where entry `index` of a register of `width` is in a (batch, width) array.
  FDE_DEVICE int64_t source(int index, int width) const {
    return (first + lesser(index % size, rows - 1)) * width + lesser(index / size, width - 1);
  }
};

// What a kernel must know of a program; fdefast/_kernels/assembly.py mirrors it.
struct Layout {
  int32_t batch, tile, tasks, threads, shared_budget;
  int32_t instructions, code_size, register_count, matrix_count, stash_count, stash_evaluations;
  int32_t state_width, input_width, constant_width;
  int32_t constant_rows;       // 1 or batch
  int32_t learnt_width;        // the constants that get a gradient come first
  int32_t saved, saved_count;  // the span of registers that the forward program hands the reverse
  // Offsets of registers; -1 where the program has none.
  int32_t time, state, inputs, constants, value;
  int32_t seed, state_gradient, input_gradient, constant_gradient;
};

template <class T>
class TiledProgram : public Layout {
 public:
  // A launch may have a second program.
  explicit TiledProgram(Call& call, bool second = false)
      : Layout(read_layout(call, second ? "second_layout" : "layout")),
        code_(call.array<int32_t>(second ? "second_code" : "code", code_size)),
        matrices_(call.array<T>(second ? "second_numbers" : "numbers",
                                matrix_count + int64_t(constant_rows) * constant_width)) {}

  // In order of how much each gains from being shared.
  void claim(Arena& arena) {
    register_place_ = arena.take(register_count * sizeof(T));
    if (arena.fits(code_size * sizeof(int32_t)))
      code_place_ = arena.take(code_size * sizeof(int32_t));
    if (arena.fits(matrix_count * sizeof(T))) matrix_place_ = arena.take(matrix_count * sizeof(T));
    stash_place_ = arena.take(stash_count * sizeof(T));
  }

  Geometry geometry(const Arena& arena) const {
    return {tasks, threads, arena.shared_bytes, arena.scratch_bytes};
  }

  FDE_DEVICE Machine<T> set_up(const Team& team, double* gradients) const {
    T *registers = register_place_.in<T>(team), *stash = stash_place_.in<T>(team);
    for (int i = team.rank; i < register_count; i += team.size) registers[i] = 0;
    for (int i = team.rank; i < stash_count; i += team.size) stash[i] = 0;
    const Machine<T> machine{
        nearby(team, code_, code_size, code_place_),          instructions, tile,     registers,
        nearby(team, matrices_, matrix_count, matrix_place_), stash,        gradients};
    team.sync();
    return machine;
  }

  FDE_DEVICE void load_constants(const Team& team, const Machine<T>& machine,
                                 const Tile<T>& rows) const {
    if (!constant_width) return;
    rows.read(team, machine.registers + constants, matrices_ + matrix_count,
              constant_rows > 1 ? constant_width : 0, constant_width);
  }

  // Calls body(tile, proceed) for this task's tiles, with their constants loaded. proceed is
  // Team::proceed for how far that tile is. False from the body stops the loop.
  template <class F>
  FDE_DEVICE void each_tile(const Team& team, const Machine<T>& machine, F body) const {
    const int64_t tiles = ceil_div(batch, tile);
    for (int64_t index = team.task; index < tiles; index += team.tasks) {
      const Tile<T> rows{index * tile, int(lesser<int64_t>(tile, batch - index * tile)), tile};
      load_constants(team, machine, rows);
      auto proceed = [&](double done) {
        return team.proceed((index - team.task + done * team.tasks) / round_up(tiles, team.tasks));
      };
      if (!body(rows, proceed)) return;
      team.sync();
    }
  }

 private:
  static Layout read_layout(Call& call, const char* name) {
    Layout layout;
    call.integers(name, reinterpret_cast<int32_t*>(&layout), sizeof(Layout) / sizeof(int32_t));
    return layout;
  }

  template <class U>
  FDE_DEVICE static const U* nearby(const Team& team, const U* data, int count,
                                    Arena::Place place) {
    if (!place.shared) return data;
    U* copy = place.in<U>(team);
    for (int i = team.rank; i < count; i += team.size) copy[i] = data[i];
    return copy;
  }

  const int32_t* code_;
  const T* matrices_;  // the constants follow
  Arena::Place register_place_{}, code_place_{}, matrix_place_{}, stash_place_{};
};

}  // namespace fdefast
