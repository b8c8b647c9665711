// One phase of an f on a graph: sparse products of arrays that are complete, and then a program of
// the machine that treats each row by itself. fdefast/_kernels/phases.py cuts f into phases.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "core/tiled_program.h"
#include "graph/rows.h"
#include "graph/sparse.h"

namespace fdefast {

// How a register is filled before the program runs, or where it goes afterwards.
enum class Transfer : int32_t {
  kTime,
  kLoad,
  kProduct,
  kWeighted,  // a product whose entries an earlier phase has computed
  kLargest,   // over the entries of each row
  kPick,      // one row for each edge
  kDots,      // of the rows at each edge's ends
  kSpread,    // one row for all
  kTotal,     // of all rows
  kTop,       // their maximum
  kStore,
  kAdd,  // to the array's rows
  kSum,  // over the task's tiles
};

template <class T>
class Phase {
 public:
  explicit Phase(Call& call)
      : program_(call),
        rows_(call.integer("rows")),
        tasks_(call.integer("tasks")),
        time_(T(call.real("time"))),
        by_rows_(call.integer("by_rows")),
        constant_count_(call.integer("constant_count")),
        constants_(call.array<T>("numbers", program_.matrix_count + constant_count_) +
                   program_.matrix_count),
        gradient_count_(call.integer("gradient_count")),
        gradients_(call.array<double>("gradients", tasks_ * gradient_count_)) {
    program_.claim(arena_);
    const int64_t count = call.integer("port_count");
    const int32_t* table = call.array<int32_t>("ports", 4 * count);
    int widest = 0;
    for (int k = 0; k < count; ++k, table += 4) {
      ports_.push_back(read_port(call, k, table));
      widest = greater(widest, ports_.back().width);
    }
    staging_ = arena_.take(widest * program_.tile * sizeof(T));
    totals_ = arena_.take(widest * sizeof(double));
  }

  Geometry geometry(const Limits&) const { return {tasks_, 1, 0, arena_.scratch_bytes}; }

  void operator()(Team& team) const {
    const Machine<T> machine = program_.set_up(team, gradients_ + team.task * gradient_count_);
    std::copy_n(constants_, constant_count_, machine.registers + program_.constants);
    for (const Port& port : ports_) {
      if (port.transfer == Transfer::kSum)
        std::fill_n(port.sum.template in<T>(team), size(port), 0);
    }
    // Each task has its own tiles and its own sums, so results do not depend on timing.
    const int64_t tiles = ceil_div(rows_, program_.tile);
    const int64_t begin = tiles * team.task / tasks_, end = tiles * (team.task + 1) / tasks_;
    int waiting = 0;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = index * program_.tile;
      const Tile<T> tile{first, int(lesser<int64_t>(program_.tile, rows_ - first)), program_.tile};
      const bool ends_sums = index + 1 == end || (index - begin) % kLongestSum == kLongestSum - 1;
      for (const Port& port : ports_) fill(team, tile, port, machine.registers + port.offset);
      Machine<T>::run(machine, team, waiting);
      for (const Port& port : ports_) {
        drain(team, tile, port, machine.registers + port.offset, ends_sums);
      }
      if (++waiting == program_.stash_evaluations || ends_sums) {
        Machine<T>::flush(machine, team, waiting, ends_sums);
        waiting = 0;
      }
      if (ends_sums && !team.proceed(0)) return;
    }
  }

 private:
  static constexpr int kLongestSum =
      64;  // tiles that are summed in T, before the sum goes to double

  struct Port {
    Transfer transfer;
    int offset, width;
    bool is_gradient;  // and so zero in a tile's spare rows, which then add nothing to any sum
    T* rows = nullptr;
    int64_t columns = 0;  // how many rows that array has, if they are not the phase's own
    SparseProduct<T> product{};
    EdgeDots<T> dots{};
    Arena::Place sum{};
    double* totals = nullptr;  // (tasks, the register's size)
  };

  enum Argument {
    kRows,
    kColumns,
    kEdges,
    kStarts,
    kSources,
    kTargets,
    kOrder,
    kWeights,
    kRun,
    kPartner,
    kPartnerRows,
    kSums,
    kCount
  };

  // "rows0", "rows1", ... A Call needs names that stay where they are.
  static const char* name(Argument argument, int port) {
    static const char* const stems[] = {"rows",    "columns", "edges",        "starts",
                                        "sources", "targets", "order",        "weights",
                                        "run",     "partner", "partner_rows", "sums"};
    static std::deque<std::string> names;
    for (int k = names.size(); k < (port + 1) * kCount; ++k) {
      names.push_back(stems[k % kCount] + std::to_string(k / kCount));
    }
    return names[port * kCount + argument].c_str();
  }

  Port read_port(Call& call, int k, const int32_t* fields) {
    Port port{Transfer(fields[0]), fields[1], fields[2], fields[3] != 0};
    if (reads_other_rows(port)) {
      read_other_rows(call, k, port);
    } else if (port.transfer == Transfer::kSum) {
      port.sum = arena_.take(size(port) * sizeof(T));
      port.totals = call.array<double>(name(kSums, k), tasks_ * size(port));
    } else if (port.transfer != Transfer::kTime) {
      port.rows = call.array<T>(name(kRows, k), rows_ * port.width);
    }
    return port;
  }

  static bool reads_other_rows(const Port& port) {
    return port.transfer > Transfer::kLoad && port.transfer < Transfer::kStore;
  }

  void read_other_rows(Call& call, int k, Port& port) const {
    const Transfer how = port.transfer;
    const int64_t width = port.width;
    auto indices = [&](Argument which, int64_t count) {
      return call.array<int32_t>(name(which, k), count);
    };
    port.columns = call.integer(name(kColumns, k));
    if (how == Transfer::kDots) {
      const int64_t run = call.integer(name(kRun, k));
      port.dots = {
          indices(kTargets, rows_),
          indices(kSources, rows_),
          call.array<T>(name(kRows, k), port.columns * width * run),
          call.array<T>(name(kPartner, k), call.integer(name(kPartnerRows, k)) * width * run),
          width,
          run};
      return;
    }
    port.rows = call.array<T>(name(kRows, k), port.columns * width);
    SparseProduct<T>& product = port.product;
    if (how == Transfer::kPick) product.sources = indices(kSources, rows_);
    if (how >= Transfer::kPick) return;
    const int64_t edges = call.integer(name(kEdges, k));
    product.starts = indices(kStarts, rows_ + 1);
    product.sources = indices(kSources, edges);
    product.x = port.rows;
    product.width = product.run = width;
    if (how == Transfer::kWeighted) {
      product.order = indices(kOrder, edges);
      product.run = call.integer(name(kRun, k));
      product.weights = call.array<T>(name(kPartner, k), edges * (width / product.run));
    } else if (how == Transfer::kProduct) {
      product.weights = call.array<T>(name(kWeights, k), edges);
      product.partner = call.optional<T>(name(kPartner, k), rows_ * width);
      if (product.partner) product.dots = call.array<double>(name(kSums, k), edges);
    }
  }

  int size(const Port& port) const { return port.width * program_.tile; }

  // With `count` in place of whole packs, since arrays are not padded.
  template <class F>
  FDE_DEVICE static void write(T* to, int count, F pack) {
    int i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, pack(i, kLanes<T>));
    if (i < count) store(to + i, pack(i, count - i), count - i);
  }

  FDE_DEVICE static void copy(T* to, const T* from, int count) {
    write(to, count, [=](int i, int lanes) { return load(from + i, lanes); });
  }

  FDE_DEVICE static void add(T* to, const T* from, int count) {
    write(to, count, [=](int i, int lanes) { return load(to + i, lanes) + load(from + i, lanes); });
  }

  void from_other_rows(const Team& team, const Port& port, T* to, int64_t first, int count) const {
    const SparseProduct<T>& product = port.product;
    const int width = port.width;
    switch (port.transfer) {
      case Transfer::kWeighted:
        return product.template rows<Combine::kByHeads>(to, first, count);
      case Transfer::kLargest:
        return product.template rows<Combine::kLargest>(to, first, count);
      case Transfer::kPick:
        return pick_rows(to, port.rows, product.sources + first, count, width);
      case Transfer::kDots:
        return port.dots.rows(to, first, count);
      case Transfer::kSpread:
        if (width == 1) return void(std::fill_n(to, count, *port.rows));
        for (int row = 0; row < count; ++row) copy(to + row * width, port.rows, width);
        return;
      case Transfer::kTotal:
        return reduce_rows<false>(to, totals_.in<double>(team), port.rows, port.columns, width);
      case Transfer::kTop:
        return reduce_rows<true>(to, totals_.in<double>(team), port.rows, port.columns, width);
      default:
        return product.partner ? product.template rows<Combine::kWithDots>(to, first, count)
                               : product.template rows<Combine::kSum>(to, first, count);
    }
  }

  FDE_DEVICE void fill(const Team& team, const Tile<T>& tile, const Port& port, T* to) const {
    const int width = port.width;
    const T* from;
    if (port.transfer == Transfer::kLoad) {
      from = port.rows + tile.first * width;
      if (by_rows_) copy(to, from, tile.rows * width);
    } else if (reads_other_rows(port)) {
      T* made = by_rows_ ? to : staging_.in<T>(team);
      from_other_rows(team, port, made, tile.first, tile.rows);
      from = made;
    } else {
      if (port.transfer == Transfer::kTime) std::fill_n(to, tile.size, time_);
      return;
    }
    if (!by_rows_) {
      return Tile<T>{0, tile.rows, tile.size}.read(team, to, from, width, width, port.is_gradient);
    }
    for (int row = tile.rows; row < tile.size; ++row) {
      for (int i = 0; i < width; ++i) to[row * width + i] = port.is_gradient ? 0 : to[i];
    }
  }

  FDE_DEVICE void drain(const Team& team, const Tile<T>& tile, const Port& port, const T* from,
                        bool ends_sums) const {
    const int width = port.width;
    if (port.transfer == Transfer::kStore) {
      if (!by_rows_) return tile.write(team, port.rows, width, from, width);
      copy(port.rows + tile.first * width, from, tile.rows * width);
    } else if (port.transfer == Transfer::kAdd) {
      T* staged = staging_.in<T>(team);
      if (!by_rows_) transpose(team, staged, width, from, tile.size, width, tile.rows);
      add(port.rows + tile.first * width, by_rows_ ? from : staged, tile.rows * width);
    } else if (port.transfer == Transfer::kSum) {
      T* sum = port.sum.template in<T>(team);
      add(sum, from, size(port));
      if (!ends_sums) return;
      team.each<T>(size(port), [&](int i) {
        accumulate(port.totals + team.task * size(port) + i, 1, load(sum + i));
        store(sum + i, Pack<T>{});
      });
    }
  }

  TiledProgram<T> program_;
  int64_t rows_, tasks_;
  T time_;
  // A program that works element by element does not mind how its registers are ordered. They then
  // hold [tile][width] like the arrays, and nothing is transposed.
  bool by_rows_;
  int64_t constant_count_;
  const T* constants_;  // after the matrices, and as their registers hold them
  int64_t gradient_count_;
  double* gradients_;  // (tasks, gradient_count), to which the matrices' gradients are added
  std::vector<Port> ports_;
  Arena arena_{0};
  Arena::Place staging_{}, totals_{};
};

}  // namespace fdefast
