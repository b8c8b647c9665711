// The scheme linearised about a solution, and its transpose, with a source at every node. Second
// derivatives are made of these (fdefast/_solver/linearised.py).
//
//   tangent     Y = y0 + t dy0 + W K,   K = J Y + source
//   transposed  mu = W^T lambda,        lambda = (from the outputs) + J^T mu + source
//
// The field's product is that with J for the one, and with J^T for the other. Where the launch is
// not `coupled`, J is zero, which leaves W and its slope in the order.
#pragma once

#include "collocation/adjoint.h"
#include "collocation/track.h"

namespace fdefast::collocation {

class ZeroField final : public ReverseField {
 public:
  explicit ZeroField(Columns columns) : n_(columns.stride()) {}

  void linearise(const Nodes& nodes, const Points&, const double*, int64_t) override {
    size_ = nodes.s * n_;
  }
  void product(const double*, double* out, bool) override { std::fill_n(out, size_, 0); }

 private:
  const size_t n_;
  size_t size_ = 0;
};

// Arrays over the nodes are laid out as the tape is, but in double.
template <class T>
struct Linearised final : Adjoint<T> {
  using Base = Adjoint<T>;
  using Base::plan, Base::mesh, Base::sides, Base::kept, Base::columns;

  const bool transposed, coupled;
  const int64_t size;
  const double *sources, *y0, *dy0;
  const double* given_slopes;  // from a tangent launch, for the gradient of the order
  double* states;              // Y, or mu
  double *feedback = nullptr, *slopes = nullptr, *outputs = nullptr;

  explicit Linearised(Call& call)
      : Base(call),
        transposed(call.integer("transposed")),
        coupled(call.integer("coupled")),
        size(this->panel_count * plan.method.nodes.s * kept),
        sources(call.array<double>("sources", size)),
        y0(call.optional<double>("y0", columns)),
        dy0(call.optional<double>("dy0", columns)),
        given_slopes(call.optional<double>("given_slopes", size)),
        states(zeros(call, "node_states", size)) {
    require(!plan.check, "a linearised launch takes one set of nodes");
    if (transposed) feedback = zeros(call, "node_feedback", size);
    if (!transposed) outputs = zeros(call, "outputs", columns * plan.time_count);
    if (call.integer("keeps_slopes")) slopes = zeros(call, "node_slopes", size);
  }

  static void launch(Call& call) {
    const Linearised self(call);
    self.plan.called ? self.run_called(call) : self.run_recorded(call);
  }

  void retreat(Crew& crew, ReverseField** fields, Integrand*, int64_t tile, int64_t first,
               int rows) const override {
    const Columns own{rows, plan.width};
    ZeroField zero(own);
    ReverseField& field = coupled ? *fields[0] : zero;
    transposed ? backward(crew, field, tile, first, own) : forward(crew, field, tile, first, own);
  }

 private:
  // Between a panel's part of an array over the nodes, and a stage array.
  template <class U>
  void read(const U* from, int64_t index, Columns own, double* stages) const {
    for (int s = plan.method.nodes.s, i = 0; i < s; ++i)
      std::copy_n(from + (index * s + i) * kept, own.count(), stages + i * own.stride());
  }
  void write(const double* stages, int64_t index, Columns own, double* to) const {
    for (int s = plan.method.nodes.s, i = 0; i < s; ++i)
      std::copy_n(stages + i * own.stride(), own.count(), to + (index * s + i) * kept);
  }

  Points points_of(int64_t index) const {
    const Nodes& nodes = plan.method.nodes;
    Points points = plan.nodes_of(mesh.panels[index], nodes);
    if (sides[0].orders) std::copy_n(sides[0].orders + index * nodes.s, nodes.s, points.orders);
    return points;
  }

  void forward(Crew& crew, ReverseField& field, int64_t tile, int64_t first, Columns own) const {
    const Nodes& nodes = plan.method.nodes;
    const size_t n = own.stride(), width = plan.width, count = own.count();
    Progress progress(crew);
    Sparsity sparsity(progress);
    Scheme scheme(plan.method, plan.orders_from(first), count, slopes != nullptr, progress);
    Track track(scheme, scheme.order_of);
    IterationSettings settings = plan.settings(false);
    settings.linear = settings.persists = true, settings.may_jump = false;
    StageSolver solver(scheme, own, settings, sparsity);
    Vector about(nodes.s * n), source(about), scratch(about), zero(n), absolute(n);
    auto output = [&](int row, int64_t index) {
      return outputs + ((first + row) * plan.time_count + index) * width;
    };
    if (y0) std::copy_n(y0 + first * width, count, track.start.begin());
    if (dy0) std::copy_n(dy0 + first * width, count, track.slope.begin());
    track.begin();
    for (int row = 0; row < own.rows; ++row)
      std::copy_n(&track.start[row * width], width, output(row, 0));
    auto f = [&](const double* y, double* out) { field.product(y, out, false); };

    for (int64_t index = mesh.starts[tile]; index < mesh.starts[tile + 1]; ++index) {
      const Panel& panel = mesh.panels[index];
      progress.report(panel.start / plan.method.span);
      const Points points = points_of(index);
      scheme.prepare(plan.length(panel), points.orders);
      track.open(panel.start);
      read(sources, index, own, source.data());
      if (coupled) {
        read(sides[0].tape, index, own, about.data());
        field.linearise(nodes, points, about.data(), 2 * index);
        for (size_t c = 0; c < n; ++c) absolute[c] = plan.underflow() * track.peak[c];
        const auto [relative, polish] = plan.linear_goals(panel);
        if (!solver.solve({f, track.known.data(), track.states.data(), track.k.data(), track.y(),
                           track.peak.data(), absolute.data(), relative, polish, zero.data(),
                           nullptr, source.data()})) {
          throw Failure{solver.saw_finite ? kDiverged : kNotFinite, panel.start};
        }
      } else {
        track.k = source;
        scheme.weights.apply(track.k.data(), track.known.data(), track.y());
      }
      write(track.y(), index, own, states);
      if (slopes) {
        track.order_slope(scratch.data());
        write(scratch.data(), index, own, slopes);
      }
      plan.each_output(panel, first, own.rows, [&](int row, int sharing, int64_t at, double time) {
        double weights[kMostStages + 1];
        nodes.interpolate((time - panel.start) / scheme.h, weights);
        for (const int end = row + sharing; row < end; ++row)
          track.sample(weights, row * width, width, output(row, at));
      });
      track.close();
    }
  }

  void backward(Crew& crew, ReverseField& field, int64_t tile, int64_t first, Columns own) const {
    const auto& side = sides[0];
    Progress progress(crew);
    Sparsity sparsity(progress);
    AdjointStepper stepper(plan, plan.method, field, first, own, sparsity);
    const size_t s = stepper.s, n = stepper.n;
    Vector source(s * n);
    for (int64_t index = mesh.starts[tile + 1] - 1; index >= mesh.starts[tile]; --index) {
      const Panel& panel = mesh.panels[index];
      progress.report(1 - panel.start / plan.method.span);
      this->gather_outputs(panel, first, own.rows, stepper);
      read(sources, index, own, source.data());
      for (size_t i = 0; i < s * n; ++i) stepper.direct[n + i] += source[i];
      std::fill(stepper.feedback.begin(), stepper.feedback.end(), 0);
      stepper.points = points_of(index);
      read(side.tape, index, own, stepper.y.data());
      if (!stepper.converges(panel, 2 * index))
        throw Failure{stepper.saw_finite() ? kDiverged : kNotFinite, panel.start};
      for (size_t node = index * s, i = 0; given_slopes && i < s; ++i, ++node) {
        stepper.add_order_gradient(i, given_slopes + node * kept,
                                   side.of_varying ? side.of_varying + node : nullptr);
      }
      write(stepper.mu.data(), index, own, states);
      write(stepper.feedback.data(), index, own, feedback);
      stepper.close(panel);
    }
    this->hand_over(side, stepper, first, own.count());
  }
};

}  // namespace fdefast::collocation
