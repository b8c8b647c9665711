// f at the nodes of a panel: a recorded program on the machine, or the caller's own.
#pragma once

#include <memory>

#include "collocation/basics.h"
#include "core/tiled_program.h"

namespace fdefast::collocation {

class Field {
 public:
  virtual void move_to(const Panel& panel, int64_t index) = 0;
  // Stage arrays. The nudged f has slightly different parameters and inputs.
  virtual void evaluate(const double* y, double* out, bool nudged) = 0;

 protected:
  ~Field() = default;
};

class ReverseField {
 public:
  virtual void move_to(const Panel& panel, int64_t index) = 0;
  // out = J^T seed, at the states y. The final pull of a panel also reaches f's parameters.
  virtual void pull(const double* y, const double* seed, double* out, bool final) = 0;

 protected:
  ~ReverseField() = default;
};

// The arrays through which a called f gets its arguments and returns its values.
struct Mailbox {
  double *panel, *points, *values;

  Mailbox(Call& call, int64_t count)
      : panel(call.optional<double>("panel", sizeof(Panel) / sizeof(double))),
        points(call.optional<double>("points", count)),
        values(call.optional<double>("values", count)) {}

  void post(const Panel& current) const { std::memcpy(panel, &current, sizeof(Panel)); }
};

class CalledField final : public Field, public ReverseField {
 public:
  CalledField(Crew& crew, const Mailbox& mailbox, int s, Columns columns)
      : crew_(crew), mailbox_(mailbox), s_(s), count_(columns.count()), n_(columns.stride()) {}

  void move_to(const Panel& panel, int64_t index) override {
    mailbox_.post(panel);
    index_ = index;
  }
  void evaluate(const double* y, double* out, bool nudged) override {
    exchange(nudged ? kEvaluateNudged : kEvaluate, y, out);
  }
  void pull(const double*, const double* seed, double* out, bool final) override {
    exchange(final ? kPullFinally : kPull, seed, out);
  }

  void exchange(Request request, const double* in, double* out) {
    for (int i = 0; i < s_; ++i) std::copy_n(in + i * n_, count_, mailbox_.points + i * count_);
    ask(crew_, request, index_);
    for (int i = 0; out && i < s_; ++i)
      std::copy_n(mailbox_.values + i * count_, count_, out + i * n_);
  }

 private:
  Crew& crew_;
  const Mailbox& mailbox_;
  const int s_;
  const size_t count_, n_;
  int64_t index_ = 0;
};

// A program with the samples of its input.
template <class T>
struct DrivenProgram {
  TiledProgram<T> program;
  int64_t knot_count, row_stride;
  const double* knots;
  const T* samples;  // (1 or batch, knots, inputs)
  Arena arena{0};

  DrivenProgram(Call& call, bool second)
      : program(call, second),
        knot_count(call.integer("knot_count")),
        row_stride(call.integer("input_rows") > 1 ? knot_count * program.input_width : 0),
        knots(call.array<double>("knots", knot_count)),
        samples(
            call.array<T>(second ? "second_inputs" : "inputs",
                          (program.batch - 1) * row_stride + knot_count * program.input_width)) {
    program.claim(arena);
  }
};

// One task's machine for a program.
template <class T>
class ProgramField final : public Field, public ReverseField {
 public:
  ProgramField* second = nullptr;     // moves along with this one, and serves as the nudged f
  double* inputs_gradient = nullptr;  // (batch, knots, inputs)
  Vector constants_gradient;          // [learnt_width][tile], of the current tile

  ProgramField(Crew& crew, const DrivenProgram<T>& driven, const Nodes& nodes, double* gradients)
      : driven_(driven),
        program_(driven.program),
        nodes_(nodes),
        memory_(new (std::align_val_t(64)) uint8_t[driven.arena.scratch_bytes]),
        team_{0, 1, nullptr, memory_.get(), crew},
        machine_(program_.set_up(team_, gradients)),
        rounded_(program_.tile * greater(program_.state_width, program_.input_width)) {}

  void enter(int64_t first, int rows) {
    rows_ = {0, rows, program_.tile};
    first_ = first;
    program_.load_constants(team_, machine_, {first, rows, program_.tile});
    constants_gradient.assign(program_.learnt_width * program_.tile, 0);
  }

  void move_to(const Panel& panel, int64_t index) override {
    if (second) second->move_to(panel, index);
    for (int i = 0; i < nodes_.s; ++i) {
      times_[i] = T(panel.times[i]);
      if (program_.inputs < 0) continue;
      const double t = panel.start + panel.h * nodes_.at[i], *knots = driven_.knots;
      const int64_t k = std::upper_bound(knots + 1, knots + driven_.knot_count - 1, t) - knots - 1;
      knot_[i] = k;
      share_[i] = lesser((t - knots[k]) / (knots[k + 1] - knots[k]), 1.0);
    }
  }

  void evaluate(const double* y, double* out, bool nudged) override {
    if (nudged) return second->evaluate(y, out, false);
    for (int i = 0; i < nodes_.s; ++i) {
      set_point(i, y + i * stride());
      Machine<T>::run(machine_, team_, turn_ = -3 - turn_);
      get(program_.value, out + i * stride());
    }
  }

  void pull(const double* y, const double* seed, double* out, bool final) override {
    for (int i = 0; i < nodes_.s; ++i) {
      pull_at(i, y + i * stride(), seed + i * stride(), out + i * stride(), final);
    }
  }

  void pull_at(int node, const double* y, const double* seed, double* out, bool final) {
    set_point(node, y);
    put(program_.seed, seed, true);
    // A node must round alike every time, or a ReLU at its kink flips and the iteration cycles.
    Machine<T>::run(machine_, team_, final ? waiting_ : -1 - (node & 1));
    get(program_.state_gradient, out);
    if (!final) return;
    if (++waiting_ == program_.stash_evaluations) flush();
    const T* constants = machine_.registers + program_.constant_gradient;
    for (size_t k = 0; k < constants_gradient.size(); ++k) constants_gradient[k] += constants[k];
    if (inputs_gradient) spread_input_gradient(node);
  }

  // Brings the gradients of the matrices up to date.
  void flush() {
    if (waiting_ && program_.stash_count) Machine<T>::flush(machine_, team_, waiting_);
    waiting_ = 0;
  }

 private:
  struct Release {
    void operator()(uint8_t* memory) const { ::operator delete[](memory, std::align_val_t(64)); }
  };

  int count() const { return rows_.rows * program_.state_width; }
  size_t stride() const { return round_up(count(), kWide); }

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

  void set_point(int node, const double* y) {
    if (program_.time >= 0) {
      T* time = machine_.registers + program_.time;
      team_.each<T>(program_.tile, [&](int i) { store(time + i, splat(times_[node])); });
    }
    if (const int width = program_.input_width; program_.inputs >= 0) {
      for (int row = 0; row < rows_.rows; ++row) {
        const T* low = driven_.samples + (first_ + row) * driven_.row_stride + knot_[node] * width;
        for (int k = 0; k < width; ++k) {
          rounded_[row * width + k] = T(low[k] + share_[node] * (double(low[k + width]) - low[k]));
        }
      }
      rows_.read(team_, machine_.registers + program_.inputs, rounded_.data(), width, width);
    }
    put(program_.state, y, false);
  }

  void spread_input_gradient(int node) {
    const int width = program_.input_width;
    const T* gradient = machine_.registers + program_.input_gradient;
    for (int row = 0; row < rows_.rows; ++row) {
      double* low = inputs_gradient + ((first_ + row) * driven_.knot_count + knot_[node]) * width;
      for (int k = 0; k < width; ++k) {
        low[k] += (1 - share_[node]) * gradient[k * program_.tile + row];
        low[k + width] += share_[node] * gradient[k * program_.tile + row];
      }
    }
  }

  const DrivenProgram<T>& driven_;
  const TiledProgram<T>& program_;
  const Nodes& nodes_;
  std::unique_ptr<uint8_t[], Release> memory_;
  const Team team_;
  const Machine<T> machine_;
  std::vector<T> rounded_;  // (rows, width)
  Tile<T> rows_{};
  int64_t first_ = 0, knot_[kMostStages] = {};
  double share_[kMostStages] = {};
  T times_[kMostStages] = {};
  int waiting_ = 0, turn_ = -1;
};

}  // namespace fdefast::collocation
