// The gradients of a solution and of its check, and how well each panel resolves their integrals.
#pragma once

#include "collocation/adjoint_stepper.h"
#include "collocation/tiles.h"

namespace fdefast::collocation {

template <class T>
struct Adjoint {
  // Of the solution or of its check.
  struct Side {
    const Method* method;
    const T *tape, *slopes;
    const double* orders;
    // The gradients of the pool, a spare pack, the samples, y0, dy0 and the orders.
    double *gradients, *of_start, *of_slope, *of_orders;
    double* of_varying;  // (panels, s), where the order varies
  };

  const Plan plan;
  const Tiles<T> tiles;
  const Mesh mesh;
  std::optional<ReverseProgram<T>> reverse;
  const int64_t panel_count, columns, kept, tensors, jump_count;
  const bool has_gates;
  const T* states_gradient;
  const double* jumps;  // the offsets of those whose times need a gradient
  double* at_jumps;     // (sides, jumps, 2, batch, width): y, and the gradient of an impulse in f
  // (panels, tensors + 2): the error in the gradient of each tensor and of the samples, then the
  // relative error in the adjoint itself. Null if they are not asked for.
  double* errors = nullptr;

  double* largest_shift;  // for each tile, of AdjointStepper::shift_gradient
  int64_t pool_count = 0, shared_count = 0;
  std::vector<Side> sides;

  explicit Adjoint(Call& call)
      : plan(call),
        tiles(call, plan),
        mesh(call, tiles.count),
        panel_count(mesh.starts[tiles.count]),
        columns(plan.batch * plan.width),
        kept(tiles.size * plan.width),
        tensors(call.integer("tensors")),
        jump_count(call.integer("jump_count")),
        has_gates(call.integer("gate_count")),
        states_gradient(call.array<T>("states_gradient", columns * plan.time_count)),
        jumps(call.array<double>("jumps", jump_count)),
        at_jumps(jump_count ? zeros(call, "at_jumps", (plan.check ? 4 : 2) * jump_count * columns)
                            : nullptr) {
    if (!plan.called) {
      pool_count = reverse.emplace(call).pool_size + call.integer("spare");
      shared_count = pool_count + (reverse->program.input_gradient < 0 ? 0 : reverse->sample_count);
    }
    if (call.integer("finds_errors")) {
      errors = zeros(call, "errors", panel_count * (tensors + 2));
    }
    const int count = plan.check ? 2 : 1;
    const int64_t size = shared_count + 3 * columns;
    double* gradients = zeros(call, "gradients", count * size + tiles.count);
    largest_shift = gradients + count * size;
    for (int k = 0; k < count; ++k, gradients += size) {
      const Method& method = k ? *plan.check : plan.method;
      const int64_t nodes = panel_count * method.nodes.s;
      double* own = gradients + shared_count;
      sides.push_back(
          {&method, call.array<T>(kTapeNames[k].states, nodes * kept),
           call.optional<T>(kTapeNames[k].slopes, nodes * kept),
           call.array<double>(kTapeNames[k].orders, method.variable ? nodes : 0), gradients, own,
           own + columns, own + 2 * columns,
           method.variable ? zeros(call, k ? "check_of_varying" : "of_varying", nodes) : nullptr});
    }
  }

  static void launch(Call& call) {
    const Adjoint self(call);
    self.plan.called ? self.run_called(call) : self.run_recorded(call);
  }

  void run_called(Call& call) const {
    run_guarded(call, 1, [&](int64_t, Crew& crew) {
      CalledField field(crew, plan.mailbox, {int(plan.batch), plan.width});
      ReverseField* fields[] = {&field, &field};
      retreat(crew, fields, errors ? &field : nullptr, 0, 0, plan.batch);
    });
  }

  void run_recorded(Call& call) const {
    require(pool_count >= reverse->pool_size + kLanes<T>, "the pool needs a spare pack");
    const int64_t* ends = call.array<int64_t>("ends", tensors);
    // Each task after the first sums into arrays of its own.
    Vector further((tiles.tasks - 1) * sides.size() * shared_count);
    auto sums = [&](int64_t task, size_t k) {
      return task ? &further[((task - 1) * sides.size() + k) * shared_count] : sides[k].gradients;
    };
    run_guarded(call, tiles.tasks, [&](int64_t task, Crew& crew) {
      ProgramField<T> forward(crew, *tiles.driven);
      std::optional<ReverseProgramField<T>> own[2];
      ReverseField* fields[2] = {};
      for (size_t k = 0; k < sides.size(); ++k) {
        double* of_samples = shared_count > pool_count ? sums(task, k) + pool_count : nullptr;
        fields[k] = &own[k].emplace(crew, forward, *reverse, sums(task, k), of_samples);
      }
      std::optional<ProgramIntegrand<T>> integrand;
      if (errors) integrand.emplace(crew, forward, *reverse, ends, tensors, errors, tensors + 2);
      tiles.each(task, [&](int64_t tile, int64_t first, int rows) {
        forward.enter(first, rows);
        for (size_t k = 0; k < sides.size(); ++k) own[k]->enter(first, rows);
        if (integrand) integrand->enter(first, {rows, plan.width});
        retreat(crew, fields, integrand ? &*integrand : nullptr, tile, first, rows);
        for (size_t k = 0; k < sides.size(); ++k) own[k]->collect();
      });
    });
    for (int64_t task = 1; task < tiles.tasks; ++task) {
      for (size_t k = 0; k < sides.size(); ++k) {
        for (int64_t i = 0; i < shared_count; ++i) sides[k].gradients[i] += sums(task, k)[i];
      }
    }
  }

  // The work on one tile.
  virtual void retreat(Crew& crew, ReverseField** fields, Integrand* integrand, int64_t tile,
                       int64_t first, int rows) const {
    const Columns own{rows, plan.width};
    const size_t n = own.stride(), count = own.count();
    Progress progress(crew);
    Sparsity sparsity(progress);
    std::optional<AdjointStepper> steppers[2];
    for (size_t k = 0; k < sides.size(); ++k)
      steppers[k].emplace(plan, *sides[k].method, *fields[k], first, own, sparsity);
    AdjointStepper& solution = *steppers[0];
    std::optional<Transfer> transfer;
    if (plan.check) transfer.emplace(solution.nodes, plan.check->nodes);
    const Vector sizes = integrand ? column_sizes(tile, count, progress) : Vector();
    Vector weight_sums(sides.size() * jump_count);
    double largest_scaled_shift = kTiny;

    for (int64_t index = mesh.starts[tile + 1] - 1; index >= mesh.starts[tile]; --index) {
      const Panel& panel = mesh.panels[index];
      progress.report(1 - panel.start / plan.method.span);
      gather_outputs(panel, first, rows, solution);
      std::fill(solution.feedback.begin(), solution.feedback.end(), 0);
      for (size_t i = 0; transfer && i <= steppers[1]->s; ++i) {
        combine(transfer->states_gradient[i], solution.s + 1, solution.direct.data(), n,
                &steppers[1]->direct[i * n]);
      }
      step(0, solution, index, count);
      if (transfer) {
        for (size_t i = 0; i < steppers[1]->s; ++i) {
          combine(transfer->values_gradient[i], solution.s, solution.feedback.data(), n,
                  &steppers[1]->feedback[i * n]);
        }
        step(1, *steppers[1], index, count);
      }
      for (size_t k = 0; jump_count && k < sides.size(); ++k)
        add_to_jumps(k, index, *steppers[k], first, rows, weight_sums);
      if (integrand) find_errors(*integrand, index, solution, *steppers[1], sizes);
      for (size_t c = 0; transfer && c < count; ++c) {
        const double shift = std::abs(solution.shift_gradient(c));
        largest_shift[tile] = greater(largest_shift[tile], shift);
        if (!integrand) continue;
        // Where f is stiff the shift's gradient is tiny, and an error in J counts against J.
        const double feedback = std::abs(solution.feedback[(solution.s - 1) * n + c]);
        largest_scaled_shift = greater(largest_scaled_shift, greater(shift, feedback) * sizes[c]);
      }
    }

    for (int64_t index = mesh.starts[tile]; integrand && index < mesh.starts[tile + 1]; ++index)
      errors[index * (tensors + 2) + tensors + 1] /= largest_scaled_shift;
    for (size_t k = 0; k < sides.size(); ++k) hand_over(sides[k], *steppers[k], first, count);
  }

  void hand_over(const Side& side, const AdjointStepper& stepper, int64_t first,
                 size_t count) const {
    const size_t offset = first * plan.width;
    for (size_t c = 0; c < count; ++c) {
      const T given = output_gradient(first + c / plan.width, 0)[c % plan.width];
      side.of_start[offset + c] = stepper.shift_gradient(c) + given;
    }
    std::copy_n(stepper.slope.begin(), count, side.of_slope + offset);
    std::copy_n(stepper.order.begin(), count, side.of_orders + offset);
  }

  const T* output_gradient(int64_t row, int64_t index) const {
    return states_gradient + (row * plan.time_count + index) * plan.width;
  }

  void gather_outputs(const Panel& panel, int64_t first, int rows, AdjointStepper& to) const {
    const size_t width = plan.width;
    std::fill(to.direct.begin(), to.direct.end(), 0);
    plan.each_output(panel, first, rows, [&](int row, int sharing, int64_t index, double time) {
      double weights[kMostStages + 1];
      to.nodes.interpolate((time - panel.start) / plan.length(panel), weights);
      for (const int end = row + sharing; row < end; ++row) {
        const T* gradient = output_gradient(first + row, index);
        each_pack(width, [&](size_t c) {
          const size_t left = width - c;
          const Wide g = widened(gradient + c, left);
          for (size_t i = 0; i <= to.s; ++i) {
            double* sum = &to.direct[i * to.n + row * width + c];
            store(sum, load(sum, left) + weights[i] * g, left);
          }
        });
      }
    });
  }

  void step(int k, AdjointStepper& stepper, int64_t index, size_t count) const {
    const Side& side = sides[k];
    const Panel& panel = mesh.panels[index];
    const size_t s = stepper.s, first = index * s;
    stepper.points = plan.nodes_of(panel, stepper.nodes);
    if (side.orders) std::copy_n(side.orders + first, s, stepper.points.orders);
    for (size_t i = 0; i < s; ++i)
      std::copy_n(side.tape + (first + i) * kept, count, &stepper.y[i * stepper.n]);
    if (!stepper.converges(panel, 2 * index + k))
      throw Failure{stepper.saw_finite() ? kDiverged : kNotFinite, panel.start};
    for (size_t i = 0; side.slopes && i < s; ++i) {
      stepper.add_order_gradient(i, side.slopes + (first + i) * kept,
                                 side.of_varying ? side.of_varying + first + i : nullptr);
    }
    stepper.close(panel);
  }

  // The last node of the panel before.
  const T* state_before(int64_t index) const {
    return sides[0].tape + (index * plan.method.nodes.s - 1) * kept;
  }

  // The gradient of an impulse at a jump, as a mean of mu over a short window after it. The weight
  // fades smoothly, since the solution would be singular wherever it jumped. Richardson's
  // extrapolation from the window and its first half removes the error of first order.
  void add_to_jumps(int k, int64_t index, const AdjointStepper& stepper, int64_t first, int rows,
                    Vector& weight_sums) const {
    auto fading = [](double x) { return std::pow(greater(1 - x, 0.0), 8); };
    const Panel& panel = mesh.panels[index];
    const size_t count = rows * plan.width;
    int64_t jump = std::lower_bound(jumps, jumps + jump_count, panel.end) - jumps;
    while (jump-- > 0 &&
           panel.start - jumps[jump] < std::sqrt(plan.check_rtol) * plan.method.span) {
      const double window = greater(plan.window_after(jumps[jump], first, rows),
                                    jumps[jump] >= panel.start ? 2 * panel.h() : 0);
      double* state = at_jumps + 2 * (k * jump_count + jump) * columns + first * plan.width;
      double *impulse = state + columns, &sum = weight_sums[k * jump_count + jump];
      for (size_t i = 0; i < stepper.s; ++i) {
        const double since = (panel.start - jumps[jump]) + panel.h() * stepper.nodes.at[i];
        const double weight = 4 * fading(2 * since / window) - fading(since / window);
        sum += weight * panel.h() * stepper.nodes.quadrature_weight(i);
        for (size_t c = 0; c < count; ++c) impulse[c] += weight * stepper.mu[i * stepper.n + c];
      }
      if (jumps[jump] < panel.start) continue;
      for (size_t c = 0; c < count; ++c) impulse[c] /= sum;
      if (panel.start > 0) std::copy_n(state_before(index), count, state);
    }
  }

  // The largest magnitude of each column; for one that stays zero, that of its tile.
  Vector column_sizes(int64_t tile, size_t count, const Progress& progress) const {
    Vector sizes(count);
    const int s = plan.method.nodes.s;
    for (int64_t node = mesh.starts[tile] * s; node < mesh.starts[tile + 1] * s; ++node) {
      progress.poll_after(count);
      for (size_t c = 0; c < count; ++c)
        sizes[c] = greater<double>(sizes[c], std::abs(sides[0].tape[node * kept + c]));
    }
    const double largest = *std::max_element(sizes.begin(), sizes.end());
    std::replace(sizes.begin(), sizes.end(), 0.0, largest > 0 ? largest : 1.0);
    return sizes;
  }

  // A gradient is the integral of mu times a derivative of f. With mu held still, the two sets of
  // nodes integrate that alike unless it is rough. Neither sees a jump before its first node, so
  // the defect at the start is added, times the width of that gap. Gates have no value there.
  void find_errors(Integrand& integrand, int64_t index, const AdjointStepper& solution,
                   const AdjointStepper& check, const Vector& sizes) const {
    const Panel& panel = mesh.panels[index];
    const size_t n = solution.n, s = solution.s;
    const bool continues = panel.onset == kSmooth && !has_gates;
    const double gap = continues * solution.nodes.at[0];
    double weights[3][kMostStages] = {}, ones[kMostStages];
    solution.nodes.lagrange(0, weights[0]);
    for (size_t i = 0; i < s; ++i)
      weights[0][i] = solution.nodes.quadrature_weight(i) - gap * weights[0][i];
    for (size_t i = 0; i < check.s; ++i) weights[1][i] = -check.nodes.quadrature_weight(i);
    weights[2][0] = gap;
    Points start;
    start.set(0, panel, plan.t0, panel.start);
    Vector before(n), seed(n), error(n);
    if (continues) std::copy_n(state_before(index), sizes.size(), before.begin());
    std::fill_n(ones, s, 1);
    combine(ones, s, solution.mu.data(), n, seed.data());

    const Rule rules[] = {{&solution.nodes, &solution.points, solution.y.data(), weights[0]},
                          {&check.nodes, &check.points, check.y.data(), weights[1]},
                          {nullptr, &start, before.data(), weights[2]}};
    integrand.quadrature_error(index, rules, seed.data(), error.data());
    // At the start J may be singular without harm, since the state has not yet moved.
    double& largest = errors[index * (tensors + 2) + tensors + 1];
    for (size_t c = 0; panel.start > 0 && c < sizes.size(); ++c)
      largest = greater(largest, std::abs(error[c]) * sizes[c]);
  }
};

}  // namespace fdefast::collocation
