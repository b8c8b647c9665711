// One trajectory with its derivatives in a few directions, all under error control.
//
// On a panel that the solution has passed, the tangents solve (I - J W) dK = J known + df/dp.
#pragma once

#include "collocation/march.h"
#include "collocation/tiles.h"

namespace fdefast::collocation {

// Column (component, direction) is at component * padded + direction.
class Tangents {
 public:
  // Fills [s][width][width + directions] with df/dy and df/d(direction), at the states y.
  using Jacobians = std::function<void(const Points& points, const double* y, double* out)>;

  // `seeds` is (3, width, directions): how y0, dy0 and the orders move with each direction.
  Tangents(Stepper& solution, int directions, const double* seeds, const double* scales,
           Jacobians jacobians)
      : solution_(solution),
        width_(solution.system.columns.width),
        s_(solution.scheme.s),
        directions_(directions),
        padded_(round_up(directions, kWide)),
        order_of_(repeated_orders()),
        track_(solution.scheme, order_of_),
        jacobians_(std::move(jacobians)),
        scales_(scales),
        order_seeds_(track_.n),
        absolute_(track_.n),
        order_slopes_(solution.track.k.size()),
        slopes_(size_t(s_) * width_ * (width_ + directions) + kWide),
        line_(s_ * width_),
        motion_(width_) {
    Vector* targets[] = {&track_.start, &track_.slope, &order_seeds_};
    for (int k = 0; k < 3 * width_; ++k) {
      std::copy_n(seeds + k * directions, directions,
                  &(*targets[k / width_])[k % width_ * padded_]);
    }
    track_.begin();
  }

  // Solves the panel that the solution has just solved. Returns its error over its tolerance.
  double attempt(const Panel& panel, const LocalError& of_values) {
    Track& values = solution_.track;
    const Plan& plan = solution_.system.plan;
    const StageMatrix& weights = solution_.scheme.weights;
    const size_t n = track_.n;
    track_.open(panel.start);
    values.order_slope(order_slopes_.data());
    jacobians_(solution_.points, values.y(), slopes_.data());
    factor_newton_matrix(
        band_, s_, width_, width_ - 1, [&](int node, int i, int j) { return row(node, i)[j]; },
        [&](int node, int other, int j) { return weights.at(node, other, j); });

    each_pack(padded_, [&](size_t d) {
      auto at = [&](Vector& array, int node, int i) { return &array[node * n + i * padded_ + d]; };
      for (int node = 0; node < s_; ++node) {
        for (int i = 0; i < width_; ++i) {
          const Wide moved = load(at(order_seeds_, 0, i)) * order_slopes_[node * values.n + i];
          store(at(track_.known, node, i), load(at(track_.known, node, i)) + moved);
        }
        for (int i = 0; i < width_; ++i) {
          Wide sum = load(row(node, i) + width_ + d, directions_ - d);
          for (int j = 0; j < width_; ++j) sum += row(node, i)[j] * load(at(track_.known, node, j));
          line_[i * s_ + node].value = sum;
        }
      }
      solve_line();
      for (int i = 0; i < width_; ++i) {
        for (int node = 0; node < s_; ++node) {
          Wide sum = load(at(track_.known, node, i));
          for (int j = 0; j < s_; ++j) sum += weights.at(node, j, i) * line_[i * s_ + j].value;
          store(at(track_.states, node + 1, i), sum);
          store(at(track_.k, node, i), line_[i * s_ + node].value);
        }
      }
    });
    // A tangent that starts at zero is measured by the effect of changing its parameter by its
    // size.
    const double rtol = kLeeway * plan.rtol;
    for (int i = 0; i < width_; ++i) {
      const double error =
          rtol * values.peak[i] + kLeeway * (plan.atol + solution_.system.noise[i]);
      for (int d = 0; d < directions_; ++d) absolute_[i * padded_ + d] = error / scales_[d];
    }
    return error_norm(track_, rtol, absolute_, [&](size_t c) {
      return of_values.shares()[order_of_[c]] * truncation_error(track_, c);
    });
  }

  void close() { track_.close(); }

  // Writes (width, directions).
  void sample(const double* weights, double* out) const {
    for (int i = 0; i < width_; ++i)
      track_.sample(weights, i * padded_, directions_, out + i * directions_);
  }

 private:
  const double* row(int node, int i) const {
    return &slopes_[(node * width_ + i) * (width_ + directions_)];
  }

  // A tangent that nothing drives stays exactly zero. Pivoting would leak rounding into it, which
  // the steps would then have to resolve.
  void solve_line() {
    for (int i = 0; i < width_; ++i) {
      motion_[i].value = Wide{};
      for (int node = 0; node < s_; ++node)
        motion_[i].value += math::abs(line_[i * s_ + node].value);
    }
    for (bool spreads = true; std::exchange(spreads, false);) {
      for (int i = 0; i < width_; ++i) {
        for (int j = 0; j < width_; ++j) {
          if (!any((motion_[i].value == 0) & (motion_[j].value != 0)) || !drives(j, i)) continue;
          motion_[i].value += motion_[j].value;
          spreads = true;
        }
      }
    }
    band_.solve(&line_[0].value);
    for (int i = 0; i < width_; ++i) {
      for (int k = i * s_; k < (i + 1) * s_; ++k)
        line_[k].value = select(motion_[i].value == 0, Wide{}, line_[k].value);
    }
  }

  bool drives(int j, int i) const {
    for (int node = 0; node < s_; ++node) {
      if (row(node, i)[j] != 0) return true;
    }
    return false;
  }

  std::vector<int> repeated_orders() const {
    std::vector<int> orders;
    for (int order : solution_.scheme.order_of) orders.insert(orders.end(), padded_, order);
    return orders;
  }

  static constexpr double kLeeway = 5;
  Stepper& solution_;
  const int width_, s_, directions_, padded_;
  const std::vector<int> order_of_;
  Track track_;
  const Jacobians jacobians_;
  const double* scales_;
  Vector order_seeds_, absolute_, order_slopes_, slopes_;
  Packs line_, motion_;
  Band band_;
};

struct Sensitivities {
  const Plan plan;
  const int directions, parameters, link_count;
  const double *y0, *dy0, *seeds, *scales;
  double *states, *jacobian;  // (times, width), and (times, width, directions)

  explicit Sensitivities(Call& call)
      : plan(call),
        directions(call.integer("directions")),
        parameters(call.integer("parameters")),
        link_count(call.integer("link_count")),
        y0(call.array<double>("initial", 2 * plan.width + directions)),
        dy0(y0 + plan.width),
        seeds(call.array<double>("seeds", 3 * plan.width * directions)),
        scales(dy0 + plan.width),
        states(call.output<double>("states", plan.time_count * plan.width)),
        jacobian(call.output<double>("jacobian", plan.time_count * plan.width * directions)) {
    require(plan.batch == 1 && !plan.method.differential && parameters <= directions,
            "sensitivities are of one trajectory at constant orders");
  }

  static void launch(Call& call) {
    const Sensitivities self(call);
    self.plan.called ? self.run_called(call) : self.run_recorded(call);
  }

  void run_called(Call& call) const {
    const int s = plan.method.nodes.s, count = s * plan.width * (plan.width + directions);
    const double* given = call.array<double>("jacobians", directions ? count : 0);
    run_guarded(call, 1, [&](int64_t, Crew& crew) {
      CalledField field(crew, plan.mailbox, {1, plan.width});
      run(crew, field, [&](const Points& points, const double* y, double* out) {
        plan.mailbox.post(points);
        field.exchange(kJacobians, s, y, nullptr);
        std::copy_n(given, count, out);
      });
    });
  }

  // A link is (place in the pool, parameter, weight).
  void run_recorded(Call& call) const {
    const DrivenProgram<double> forward(call, false);
    std::optional<ReverseProgram<double>> backward;
    if (directions) backward.emplace(call);
    const double* links = call.array<double>("links", 3 * link_count);
    const int width = plan.width;
    run_guarded(call, 1, [&](int64_t, Crew& crew) {
      ProgramField<double> field(crew, forward);
      field.enter(0, 1);
      if (!directions) return run(crew, field, nullptr);
      Vector gradients(backward->pool_size + kWide), seed(width);
      ReverseProgramField<double> reverse(crew, field, *backward, gradients.data(), nullptr);
      reverse.enter(0, 1);
      run(crew, field, [&](const Points& points, const double* y, double* out) {
        reverse.linearise(plan.method.nodes, points, y, 0);
        for (int k = 0; k < points.count * width; ++k, out += width + directions) {
          seed[k % width] = 1;
          reverse.product_at(k / width, seed.data(), out, true);
          reverse.collect();
          seed[k % width] = 0;
          std::fill_n(out + width, parameters, 0);
          for (const double* link = links; link < links + 3 * link_count; link += 3)
            out[width + int(link[1])] += link[2] * gradients[int(link[0])];
          std::fill(gradients.begin(), gradients.end(), 0);
        }
      });
    });
  }

  void run(Crew& crew, Field& field, const Tangents::Jacobians& jacobians) const {
    const int width = plan.width;
    System system(plan, crew, field, 0, 1);
    Stepper solution(system, plan.method, y0, dy0, directions > 0);
    std::copy_n(y0, width, states);
    std::copy_n(seeds, width * directions, jacobian);
    std::optional<Tangents> tangents;
    if (directions) tangents.emplace(solution, directions, seeds, scales, jacobians);
    March march(solution, [&](const Panel& panel) {
      plan.each_output(panel, 0, 1, [&](int, int, int64_t index, double time) {
        double weights[kMostStages + 1];
        plan.method.nodes.interpolate((time - panel.start) / panel.h(), weights);
        solution.track.sample(weights, 0, width, states + index * width);
        if (tangents) tangents->sample(weights, jacobian + index * width * directions);
      });
      if (tangents) tangents->close();
    });
    if (!tangents) return march.adaptively();
    march.adaptively([&](const Panel& panel, const LocalError& of_values) {
      return tangents->attempt(panel, of_values);
    });
  }
};

}  // namespace fdefast::collocation
