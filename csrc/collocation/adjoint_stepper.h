// The exact adjoint of a collocation solution, one panel at a time, backward.
//
// With lambda the gradient of Y and mu that of f's values, a panel's equations are
//   mu = (the gradient of K from later panels) + W^T lambda,
//   lambda = (the gradient of Y from the outputs and the next panel) + J^T mu.
#pragma once

#include "collocation/modes.h"
#include "collocation/plan.h"

namespace fdefast::collocation {

class AdjointStepper {
 public:
  const Nodes& nodes;
  const size_t s, n;
  Points points{};
  Vector y, mu;
  Vector feedback;  // J^T mu; a guess at it before the panel is solved
  Vector direct;    // the gradient from outputs: of the state before the panel, then of Y
  Vector start, slope, order;  // the gradients of y0, dy0 and the orders, for each column

  AdjointStepper(const Plan& plan, const Method& method, ReverseField& field, int64_t first_row,
                 Columns columns, Sparsity& sparsity)
      : nodes(method.nodes),
        s(nodes.s),
        n(columns.stride()),
        y(s * n),
        mu(s * n),
        feedback(s * n),
        direct((s + 1) * n),
        start(n),
        slope(n),
        order(n),
        plan_(plan),
        field_(field),
        count_(columns.count()),
        scheme_(method, plan.orders_from(first_row), count_, false, sparsity.progress),
        modes_(scheme_, scheme_.order_of),
        solver_(scheme_, columns, plan.settings(true), sparsity),
        later_(s * n),
        lambda_(s * n),
        carried_(n),
        zero_(n),
        absolute_(n),
        memoryless_(n) {
    for (size_t c = 0; c < count_; ++c) memoryless_[c] = scheme_.is_memoryless(scheme_.order_of[c]);
  }

  // Solves a panel, once `points`, `y`, `direct` and `feedback` are set.
  bool converges(const Panel& panel, int64_t index) {
    scheme_.prepare(plan_.length(panel), points.orders);
    field_.linearise(nodes, points, y.data(), index);
    modes_.write_adjoint(later_.data());
    if (scheme_.method.differential)
      scheme_.to_density.apply(later_.data(), nullptr, later_.data(), true);
    for (size_t c = 0; c < n; ++c) direct[s * n + c] += carried_[c];
    for (size_t i = 0; i < s * n; ++i) lambda_[i] = direct[n + i] + feedback[i];
    auto f = [&](const double* seed, double* out) { field_.product(seed, out, false); };
    const auto [relative, polish] = plan_.linear_goals(panel);
    if (!solver_.solve({f, later_.data(), zero_.data(), lambda_.data(), mu.data(), zero_.data(),
                        absolute_.data(), relative, polish, zero_.data(), nullptr, &direct[n]})) {
      return false;
    }
    field_.product(mu.data(), later_.data(), true);
    for (size_t i = 0; i < s * n; ++i) feedback[i] = lambda_[i] - direct[n + i];
    return true;
  }
  bool saw_finite() const { return solver_.saw_finite; }

  // Adds what the order's slopes at a node give to `order`, or to `*varying` if that is not null.
  template <class T>
  void add_order_gradient(int node, const T* slopes, double* varying) {
    const double* weight = &(scheme_.method.differential ? mu : lambda_)[node * n];
    for (size_t c = 0; varying && c < count_; ++c) *varying += weight[c] * slopes[c];
    for (size_t c = 0; !varying && c < count_; ++c) order[c] += weight[c] * slopes[c];
  }

  // Passes the solved panel's gradients on to the start and to the history.
  void close(const Panel& panel) {
    const bool differential = scheme_.method.differential;
    const double underflow = plan_.underflow();
    std::copy_n(direct.begin(), n, carried_.begin());
    for (size_t i = 0; i < s; ++i) {
      const double t = panel.start + scheme_.h * nodes.at[i];
      const double repeats = differential || nodes.at[i] == 0;
      each_pack(n, [&](size_t c) {
        const Wide own = load(&lambda_[i * n + c]);
        const Wide remembered = select(load(&memoryless_[c]) + repeats > 0, Wide{}, own);
        store(&absolute_[c], greater(load(&absolute_[c]), underflow * math::abs(own)));
        store(&carried_[c], load(&carried_[c]) + (own - remembered));
        store(&start[c], load(&start[c]) + remembered);
        store(&slope[c], load(&slope[c]) + t * remembered);
        store(&lambda_[i * n + c], differential ? -load(&mu[i * n + c]) : remembered);
      });
    }
    modes_.read_adjoint(lambda_.data());
  }

  // The gradient of a shift of the state from the closed panel on. After the first, that of y0.
  double shift_gradient(size_t column) const { return start[column] + carried_[column]; }

 private:
  const Plan& plan_;
  ReverseField& field_;
  const size_t count_;
  Scheme scheme_;
  Modes modes_;
  StageSolver solver_;
  Vector later_, lambda_, carried_, zero_, absolute_, memoryless_;
};

}  // namespace fdefast::collocation
