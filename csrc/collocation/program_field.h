// A recorded f on the machine, with its vector-Jacobian products.
#pragma once

#include <memory>

#include "collocation/fields.h"
#include "collocation/gates.h"
#include "core/tiled_program.h"

namespace fdefast::collocation {

// A program with the samples of its input.
template <class T>
struct DrivenProgram {
  TiledProgram<T> program;
  int64_t knot_count, knot_stride, sample_count, row_stride;
  const double* knots;  // (1 or batch, knots)
  const T* samples;     // (1 or batch, knots, inputs)
  Arena arena{0};

  DrivenProgram(Call& call, bool reverse)
      : program(call, reverse),
        knot_count(call.integer("knot_count")),
        knot_stride(call.integer("knot_rows") > 1 ? knot_count : 0),
        sample_count(call.integer("input_rows") * knot_count * program.input_width),
        row_stride(call.integer("input_rows") > 1 ? knot_count * program.input_width : 0),
        knots(call.array<double>("knots", call.integer("knot_rows") * knot_count)),
        samples(call.array<T>("inputs", sample_count)) {
    program.claim(arena);
  }

  // Where a time lies between two knots.
  struct Place {
    int64_t knot;
    double share;
  };
  Place locate(int64_t row, double t) const {
    const double* own = knots + row * knot_stride;
    const int64_t k = std::upper_bound(own + 1, own + knot_count - 1, t) - own - 1;
    return {k, lesser((t - own[k]) / (own[k + 1] - own[k]), 1.0)};
  }
  // Calls body(row, place) for each row of a tile.
  template <class F>
  void each_place(int64_t first, int rows, double t, F body) const {
    Place place{};
    for (int row = 0; row < rows; ++row) {
      if (row == 0 || knot_stride) place = locate(first + row, t);
      body(row, place);
    }
  }
  T input(int64_t row, Place place, int which) const {
    const T* low = samples + row * row_stride + place.knot * program.input_width + which;
    return T(*low + place.share * (double(low[program.input_width]) - *low));
  }
};

// One task's machine for a program, and the way of a tile's columns into and out of its registers.
template <class T>
class TileMachine {
 public:
  TileMachine(Crew& crew, const DrivenProgram<T>& driven, double* gradients)
      : driven_(driven),
        program_(driven.program),
        memory_(new (std::align_val_t(64)) uint8_t[driven.arena.scratch_bytes]),
        team_{0, 1, nullptr, memory_.get(), crew},
        machine_(program_.set_up(team_, gradients)),
        rounded_(program_.tile * greater(program_.state_width, program_.input_width)) {}

  void enter(int64_t first, int rows) {
    rows_ = {0, rows, program_.tile};
    first_ = first;
    program_.load_constants(team_, machine_, {first, rows, program_.tile});
  }

 protected:
  struct Release {
    void operator()(uint8_t* memory) const { ::operator delete[](memory, std::align_val_t(64)); }
  };

  int count() const { return rows_.rows * program_.state_width; }
  size_t stride() const { return round_up(count(), kWide); }

  // Matrices are swept in turns from either end, so that one sweep finds the last one's in cache.
  void run() { Machine<T>::run(machine_, team_, turn_ = -3 - turn_); }

  void put(int to, const double* from, bool zero_spare) {
    const int width = program_.state_width;
    T* rounded = program_.tile == 1 ? machine_.registers + to : rounded_.data();
    std::copy_n(from, count(), rounded);
    if (program_.tile > 1)
      rows_.read(team_, machine_.registers + to, rounded, width, width, zero_spare);
  }

  void get(int from, double* to) {
    const int width = program_.state_width;
    const T* source = machine_.registers + from;
    if (program_.tile > 1) rows_.write(team_, rounded_.data(), width, source, width);
    std::copy_n(program_.tile > 1 ? rounded_.data() : source, count(), to);
  }

  void set_time(const Points& points, int i) {
    if (program_.time >= 0) {
      T* time = machine_.registers + program_.time;
      team_.each<T>(program_.tile, [&](int k) { store(time + k, splat(T(points.times[i]))); });
    }
    if (program_.inputs < 0) return;
    const int width = program_.input_width;
    driven_.each_place(first_, rows_.rows, points.offsets[i], [&](int row, auto place) {
      for (int k = 0; k < width; ++k)
        rounded_[row * width + k] = driven_.input(first_ + row, place, k);
    });
    rows_.read(team_, machine_.registers + program_.inputs, rounded_.data(), width, width);
  }

  const DrivenProgram<T>& driven_;
  const TiledProgram<T>& program_;
  std::unique_ptr<uint8_t[], Release> memory_;
  const Team team_;
  const Machine<T> machine_;
  std::vector<T> rounded_;  // (rows, width)
  Tile<T> rows_{};
  int64_t first_ = 0;
  int turn_ = -1;
};

template <class T>
class ProgramField final : public TileMachine<T>, public Field {
 public:
  ProgramField(Crew& crew, const DrivenProgram<T>& driven)
      : TileMachine<T>(crew, driven, nullptr) {}

  void evaluate(const Points& points, const double* y, double* out) override {
    for (int i = 0; i < points.count; ++i) {
      run_at(points, i, y);
      this->get(this->program_.value, out + i * this->stride());
    }
  }

  // Returns the registers that the reverse program needs of this evaluation.
  const T* run_at(const Points& points, int i, const double* y) {
    this->set_time(points, i);
    this->put(this->program_.state, y + i * this->stride(), false);
    this->run();
    return this->machine_.registers + this->program_.saved;
  }
};

// For one small trajectory, whose registers would leave most lanes idle: each lane takes a point.
template <class T>
class LanesField final : public TileMachine<T>, public Field {
  using Base = TileMachine<T>;
  using Base::driven_, Base::machine_, Base::program_;

 public:
  LanesField(Crew& crew, const DrivenProgram<T>& driven) : Base(crew, driven, nullptr) {
    this->enter(0, 1);
  }

  void evaluate(const Points& points, const double* y, double* out) override {
    const int tile = program_.tile, width = program_.state_width, inputs = program_.input_width;
    const size_t n = this->stride();
    T* registers = machine_.registers;
    for (int first = 0; first < points.count; first += tile) {
      const int count = lesser<int>(tile, points.count - first);
      for (int lane = 0; lane < tile; ++lane) {
        const int i = first + lesser(lane, count - 1);
        if (program_.time >= 0) registers[program_.time + lane] = T(points.times[i]);
        for (int c = 0; c < width; ++c)
          registers[program_.state + c * tile + lane] = T(y[i * n + c]);
        if (program_.inputs < 0) continue;
        const auto place = driven_.locate(0, points.offsets[i]);
        for (int c = 0; c < inputs; ++c)
          registers[program_.inputs + c * tile + lane] = driven_.input(0, place, c);
      }
      this->run();
      for (int lane = 0; lane < count; ++lane) {
        for (int c = 0; c < width; ++c)
          out[(first + lane) * n + c] = registers[program_.value + c * tile + lane];
      }
    }
  }
};

// The reverse program, and where the gradients of its constants belong in the pool.
template <class T>
struct ReverseProgram : DrivenProgram<T> {
  int64_t pool_size, place_stride, gate_count;
  const int64_t* places;  // (1 or batch, learnt_width)
  const int64_t* gates;   // (gate_count, 2): where each starts among the saved registers; its size

  explicit ReverseProgram(Call& call)
      : DrivenProgram<T>(call, true),
        pool_size(call.integer("pool_size")),
        place_stride(call.integer("place_rows") > 1 ? this->program.learnt_width : 0),
        gate_count(call.integer("gate_count")),
        places(call.array<int64_t>(
            "places", (this->program.batch - 1) * place_stride + this->program.learnt_width)),
        gates(call.array<int64_t>("gates", 2 * gate_count)) {}
};

template <class T>
class ReverseProgramField final : public TileMachine<T>, public ReverseField {
  using Base = TileMachine<T>;
  using Base::machine_, Base::program_, Base::rows_, Base::first_;

 public:
  // Adds to `of_pool`, which ends in a spare pack, and to `of_samples` unless that is null.
  ReverseProgramField(Crew& crew, ProgramField<T>& forward, const ReverseProgram<T>& reverse,
                      double* of_pool, double* of_samples)
      : Base(crew, reverse, of_pool),
        forward_(forward),
        reverse_(reverse),
        of_samples_(of_samples),
        of_constants_(program_.learnt_width * program_.tile) {}

  void linearise(const Nodes& nodes, const Points& points, const double* y, int64_t) override {
    save(points, y);
    for (const int64_t* gate = reverse_.gates; gate < reverse_.gates + 2 * reverse_.gate_count;
         gate += 2)
      margins_to_gates(nodes, &saved_[gate[0]], gate[1], program_.saved_count);
  }

  // Evaluates f, and keeps what its reverse needs.
  void save(const Points& points, const double* y) {
    const size_t count = program_.saved_count;
    points_ = points;
    saved_.resize(greater<size_t>(saved_.size(), points.count * count));
    for (int i = 0; i < points.count; ++i)
      std::copy_n(forward_.run_at(points, i, y), count, &saved_[i * count]);
  }

  void product(const double* seed, double* out, bool final) override {
    const size_t n = this->stride();
    for (int i = 0; i < points_.count; ++i) product_at(i, seed + i * n, out + i * n, final);
  }

  void product_at(int i, const double* seed, double* out, bool final) {
    this->set_time(points_, i);
    std::copy_n(&saved_[i * program_.saved_count], program_.saved_count,
                machine_.registers + program_.saved);
    this->put(program_.seed, seed, true);
    final ? Machine<T>::run(machine_, this->team_, waiting_) : this->run();
    this->get(program_.state_gradient, out);
    if (!final) return;
    if (++waiting_ == program_.stash_evaluations) flush();
    const T* constants = machine_.registers + program_.constant_gradient;
    for (size_t k = 0; k < of_constants_.size(); ++k) of_constants_[k] += constants[k];
    if (of_samples_) spread_over_samples(points_.offsets[i]);
  }

  // Brings the pool's gradient up to date.
  void collect() {
    flush();
    for (int row = 0; row < rows_.rows; ++row) {
      const int64_t* places = reverse_.places + (first_ + row) * reverse_.place_stride;
      for (int k = 0; k < program_.learnt_width; ++k)
        machine_.gradients[places[k]] += of_constants_[k * program_.tile + row];
    }
    std::fill(of_constants_.begin(), of_constants_.end(), 0);
  }

  // Calls body(first, count) for the entries of the samples' gradient that these times reach.
  template <class F>
  void each_reached(double from, double to, F body) const {
    int64_t last = 0;
    reverse_.each_place(first_, of_samples_ ? rows_.rows : 0, from, [&](int row, auto place) {
      if (row == 0 || reverse_.knot_stride) last = reverse_.locate(first_ + row, to).knot + 1;
      body(sample_gradient(row, place.knot), (last + 1 - place.knot) * program_.input_width);
    });
  }

 private:
  void flush() {
    if (waiting_ && program_.stash_count) Machine<T>::flush(machine_, this->team_, waiting_);
    waiting_ = 0;
  }

  double* sample_gradient(int row, int64_t knot) const {
    return of_samples_ + (first_ + row) * reverse_.row_stride + knot * program_.input_width;
  }

  void spread_over_samples(double t) {
    const int width = program_.input_width;
    const T* gradient = machine_.registers + program_.input_gradient;
    reverse_.each_place(first_, rows_.rows, t, [&](int row, auto place) {
      double* low = sample_gradient(row, place.knot);
      for (int k = 0; k < width; ++k) {
        low[k] += (1 - place.share) * gradient[k * program_.tile + row];
        low[k + width] += place.share * gradient[k * program_.tile + row];
      }
    });
  }

  ProgramField<T>& forward_;
  const ReverseProgram<T>& reverse_;
  double* const of_samples_;
  Vector of_constants_;  // [learnt_width][tile]
  Points points_{};
  std::vector<T> saved_;  // for each point
  int waiting_ = 0;
};

template <class T>
class ProgramIntegrand final : public Integrand {
 public:
  // `ends` is where each tensor ends in the pool. `errors` has a row for each panel, and in it an
  // entry for each tensor and then one for the samples.
  ProgramIntegrand(Crew& crew, ProgramField<T>& forward, const ReverseProgram<T>& reverse,
                   const int64_t* ends, int tensors, double* errors, int64_t errors_stride)
      : ends_(ends),
        tensors_(tensors),
        errors_(errors),
        errors_stride_(errors_stride),
        of_pool_(reverse.pool_size + kLanes<T>),
        of_samples_(reverse.program.input_gradient < 0 ? 0 : reverse.sample_count),
        field_(crew, forward, reverse, of_pool_.data(),
               of_samples_.empty() ? nullptr : of_samples_.data()) {}

  void enter(int64_t first, Columns columns) {
    field_.enter(first, columns.rows);
    for (Vector* row : {&seed_, &term_}) row->assign(columns.stride(), 0);
  }

  void quadrature_error(int64_t panel, const Rule (&rules)[3], const double* seed,
                        double* out) override {
    const size_t n = seed_.size();
    double from = kInfinity, to = 0;
    std::fill_n(out, n, 0);
    for (const Rule& rule : rules) {
      if (!rule.nodes && rule.weights[0] == 0) continue;
      rule.nodes ? field_.linearise(*rule.nodes, *rule.points, rule.y, 0)
                 : field_.save(*rule.points, rule.y);
      for (int i = 0; i < rule.points->count; ++i) {
        from = lesser(from, rule.points->offsets[i]), to = greater(to, rule.points->offsets[i]);
        combine(&rule.weights[i], 1, seed, n, seed_.data());
        field_.product_at(i, seed_.data(), term_.data(), true);
        for (size_t c = 0; c < n; ++c) out[c] += term_[c];
      }
    }
    field_.collect();
    double* errors = errors_ + panel * errors_stride_;
    for (int k = 0; k < tensors_; ++k) {
      const int64_t first = k ? ends_[k - 1] : 0;
      errors[k] = take_largest(&of_pool_[first], ends_[k] - first);
    }
    field_.each_reached(from, to, [&](double* first, int64_t count) {
      errors[tensors_] = greater(errors[tensors_], take_largest(first, count));
    });
  }

 private:
  // Leaves zeros behind.
  static double take_largest(double* x, int64_t count) {
    Largest largest;
    each_pack(count, [&](size_t i) {
      largest.see(math::abs(load(x + i, count - i)));
      store(x + i, Wide{}, count - i);
    });
    return largest.value();
  }

  const int64_t* ends_;
  const int tensors_;
  double* const errors_;
  const int64_t errors_stride_;
  Vector of_pool_, of_samples_, seed_, term_;
  ReverseProgramField<T> field_;
};

}  // namespace fdefast::collocation
