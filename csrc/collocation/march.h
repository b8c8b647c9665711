// Chooses the panels of a solve and steps through them.
#pragma once

#include "collocation/plan.h"
#include "collocation/track.h"

namespace fdefast::collocation {

// Something that the panels must resolve beside the solution.
class Companion {
 public:
  // Its error, relative to its tolerance, on a panel that the solution has passed.
  virtual double attempt(const Panel& panel) = 0;
  virtual void close() = 0;
  // It has brought the solve to a halt. False if it can yield no further.
  virtual bool yield() = 0;

 protected:
  ~Companion() = default;
};

class March {
 public:
  const Plan& plan;
  const Columns columns;
  Field& field;
  Scheme scheme;
  Track track;
  StageSolver solver;

  March(const Plan& plan, Crew& crew, Field& field, int64_t first_row, int rows, bool wants_slopes)
      : plan(plan),
        columns{rows, plan.width},
        field(field),
        scheme(plan.method, plan.orders_from(first_row), columns.count(), wants_slopes),
        track(scheme, scheme.order_of),
        solver(scheme, columns, plan.habits(false)),
        crew_(crew),
        defect_(track.k.size()),
        absolute_(track.n) {}

  // Calls accept(panel) on each panel that stands. `track` must have its start and slope.
  void run(Companion* companion, const std::function<void(const Panel&)>& accept) {
    companion_ = companion;
    track.begin();
    std::fill_n(track.slack.begin(), columns.count(), kSafety * plan.atol);
    plan.steps ? run_fixed(accept) : run_adaptive(accept);
  }

  double rtol() const { return greater(kSafety * plan.rtol, 2 * plan.eps); }

  // Solves the current panel for a track with the solution's columns. Returns its error relative
  // to its tolerance, and infinity if the iteration fails.
  double advance(Track& own, const std::function<void(const double*, double*)>& f) {
    own.open(panel_);
    // The iteration's errors add up over the panels.
    const double share = std::clamp(panel_.h / plan.method.span, 2e-3, 5e-2);
    for (size_t c = 0; c < own.n; ++c) absolute_[c] = own.slack[c] * (&own == &track ? share : 0.2);
    const double relative = greater(share * rtol(), plan.eps);
    if (!solver.solve({f, own.known.data(), own.states.data(), own.k.data(), own.y(),
                       own.peak.data(), absolute_.data(), relative, track.peak.data()})) {
      return kInfinity;
    }
    return plan.steps ? 0 : error(own, rtol(), continues_ ? hidden_jump(own) : nullptr);
  }

  double error(Track& own, double tolerance, const double* extra) const {
    // On the first panel the solution is singular, and its coefficients fall off slowly.
    return own.error(tolerance, extra, relief_) * (panel_.start == singular_at_ ? 3 : 1);
  }

 private:
  static constexpr double kSafety = 0.4;
  static constexpr int kMostForced = 40, kPatience = 2000;

  void run_fixed(const std::function<void(const Panel&)>& accept) {
    for (const double h = plan.max_step; index_ < plan.steps;) {
      const double end = index_ + 1 == plan.steps ? kInfinity : h * double(index_ + 1);
      if (attempt(h * double(index_), end, h, plan.stops[0]) > 1) {
        throw Failure{solver.saw_finite ? kDiverged : kNotFinite, panel_.start};
      }
      close(accept);
    }
  }

  void run_adaptive(const std::function<void(const Panel&)>& accept) {
    const double order = scheme.s - 0.5;
    const Stop* stop = plan.stops;
    double t = 0, h = 0.01 * plan.method.span, wish = h, after_stop = kInfinity;
    double rejected_h = 0, rejected_error = 0, checked_at = 0;
    for (int forced = 0, attempts = 0;;) {
      const double floor = greater(1e-18 * plan.watched_from, 0x1p-51 * t);
      h = lesser(greater(h, floor), plan.max_step);
      const double left = stop->offset - t;
      const double end = left <= 1.001 * h ? stop->offset : t + lesser(h, left / 2);
      const bool arrives = end == stop->offset;
      const bool is_last = arrives && stop + 1 == plan.stops + plan.stop_count;
      const bool at_floor = h <= floor || left <= floor;
      wish = rejected_h ? wish : h;
      h = end - t;
      const double error = attempt(t, is_last ? kInfinity : end, h, *stop);

      // At a jump in f the steps shrink to the rounding of time, and must then go on regardless.
      const bool must_pass =
          at_floor && error < kInfinity && forced < kMostForced && (forced > 0 || !is_exploding());
      const bool stalls = ++attempts > kPatience && t - checked_at < 1e-3 * t;
      if (attempts > kPatience) attempts = 0, checked_at = t;
      if (stalls || (error > 1 && at_floor && !must_pass)) {
        relax(stalls ? kStalled : solver.saw_finite ? kCollapsed : kNotFinite, t);
        h = wish, forced = 0, rejected_h = 0;
        continue;
      }
      if (error > 1 && !must_pass) {
        // Near a singularity the error falls far more slowly than the method's order says.
        double seen = t == singular_at_ ? 1.5 : 0.75 * order;
        if (rejected_h && rejected_error < kInfinity) {
          seen =
              std::clamp(std::log(rejected_error / error) / std::log(rejected_h / h), 0.1, order);
        }
        rejected_h = h, rejected_error = error;
        const double least = t == singular_at_ ? (error < kInfinity ? 1e-4 : 0.05) : 0.25;
        h *= std::clamp(std::pow(0.6 / error, 1 / seen), least, 0.8);
        continue;
      }

      close(accept);
      if (is_last) return;
      forced = error > 1 ? forced + 1 : 0;
      if (h > 1e6 * floor) calm_peak_ = track.peak;
      double growth = lesser(std::pow(0.4 / error, 1 / order), 4.0);
      if (t == singular_at_) {
        after_stop = h * lesser(growth, 2.0);
        growth = greater(growth, 1.0);
      } else if (!rejected_h) {
        // What limits the step is often the distance from the last singularity.
        growth = lesser(growth * (end - singular_at_) / (t - singular_at_), 8.0);
      } else {
        growth = lesser(growth, 1.2);
      }
      h = greater(h * growth, arrives && !rejected_h ? wish : 0);
      t = end, rejected_h = 0, continues_ = true;
      if (arrives) {
        continues_ = stop->latest == kInfinity;
        // Kinks in an input tend to be alike; a jump is searched for afresh.
        if (continues_ && singular_at_ > 0) h = lesser(h, after_stop);
        singular_at_ = checked_at = t, attempts = 0, ++stop;
      }
    }
  }

  double attempt(double start, double end, double h, const Stop& stop) {
    if (!crew_.proceed(start / plan.method.span)) throw Failure{kInterrupted};
    panel_.start = start, panel_.end = end, panel_.h = h;
    for (int i = 0; i < scheme.s; ++i) {
      const double t = plan.t0 + (start + h * plan.method.nodes.at[i]);
      panel_.times[i] = lesser(greater(t, stop.earliest), stop.latest);
    }
    if (plan.method.variable) {
      plan.mailbox.post(panel_);
      ask(crew_, kOrders);
      std::memcpy(&panel_, plan.mailbox.panel, sizeof(Panel));
    }
    scheme.prepare(panel_);
    field.move_to(panel_, index_);
    // An early error of e reaches a later time t as about e (end / t)^(1 - a).
    relief_.clear();
    for (size_t o = 0; end < plan.watched_from && o < scheme.orders.size(); ++o) {
      const double decay = std::pow(end / plan.watched_from, greater(0.0, 1 - scheme.orders[o]));
      relief_.push_back(lesser(1.0, 3 * decay));
    }
    if (is_lenient_) allow_rounding();
    const double own =
        advance(track, [&](const double* y, double* out) { field.evaluate(y, out, false); });
    const double other = own <= 1 && companion_ ? companion_->attempt(panel_) : 0;
    if (greater(own, other) > 1) companion_objects_ = other > own;
    waits_for_companion_ = own > 1 && companion_;
    return greater(own, other);
  }

  void close(const std::function<void(const Panel&)>& accept) {
    if (waits_for_companion_ && companion_->attempt(panel_) == kInfinity && !companion_->yield()) {
      throw Failure{kCollapsed, panel_.start};
    }
    accept(panel_);
    track.close();
    if (companion_) companion_->close();
    ++index_;
  }

  // No node sees a jump in f before the first. This is what the mismatch at 0 would do to Y.
  const double* hidden_jump(const Track& own) {
    const int s = scheme.s;
    const double* to_legendre = plan.method.nodes.to_legendre;
    std::fill(defect_.begin(), defect_.end(), 0);
    std::copy(own.last_k.begin(), own.last_k.end(), defect_.begin());
    for (int j = 0; j < s; ++j) {
      double weight = 0;
      for (int k = 0; k < s; ++k) weight += to_legendre[k * s + j] * (k % 2 ? -1 : 1);
      each_pack(own.n, [&](size_t c) {
        store(&defect_[c], load(&defect_[c]) - weight * load(&own.k[j * own.n + c]));
      });
    }
    solver.damp(defect_.data());
    scheme.weights.apply(defect_.data(), nullptr, defect_.data(), false, 0.3);
    return defect_.data();
  }

  // Whether the state has grown while the steps shrank, which it does not before a jump in f.
  bool is_exploding() const {
    for (size_t c = 0; c < calm_peak_.size(); ++c) {
      if (calm_peak_[c] > 0 && track.peak[c] > 2 * calm_peak_[c]) return true;
    }
    return false;
  }

  // The solve has come to a halt. Gives up what can be given up, or else the solve.
  void relax(Outcome outcome, double t) {
    if (companion_objects_ && companion_->yield()) return;
    if (is_lenient_) throw Failure{outcome, t};
    is_lenient_ = true;
  }

  // A component that is nothing but rounding from the others has no relative accuracy to keep.
  void allow_rounding() {
    for (int first = 0; first < columns.count(); first += columns.width) {
      const double* peaks = &track.peak[first];
      const double noise = 8 * plan.eps * *std::max_element(peaks, peaks + columns.width);
      for (int i = 0; i < columns.width; ++i) {
        track.slack[first + i] = kSafety * plan.atol + (peaks[i] < 100 * noise ? noise : 0);
      }
    }
  }

  Crew& crew_;
  Companion* companion_ = nullptr;
  Panel panel_{};
  int64_t index_ = 0;
  double singular_at_ = 0;  // the start, or the last stop
  bool continues_ = false;  // f has no known jump at the panel's start
  bool is_lenient_ = false, companion_objects_ = false, waits_for_companion_ = false;
  Vector defect_, absolute_, relief_, calm_peak_;
};

// The difference to a solve with everything that gets a gradient slightly nudged. It obeys the
// tangent equation, so panels that resolve it give accurate gradients where the values alone would
// allow long ones.
class Twin final : public Companion {
 public:
  Track track;

  explicit Twin(March& march) : track(march.scheme, march.scheme.order_of), march_(march) {}

  double attempt(const Panel&) override {
    if (!is_alive_) return 0;
    point_ = march_.solver.point;
    value_ = march_.solver.value;
    moved_.resize(point_.size());
    const double* last = march_.track.y() + (track.s - 1) * track.n;
    for (size_t c = 0; c < track.n; ++c) {
      track.slack[c] = 12 * march_.plan.eps * greater(march_.track.peak[c], std::abs(last[c]));
    }
    return march_.advance(track, [&](const double* difference, double* out) {
      for (size_t i = 0; i < moved_.size(); ++i) moved_[i] = point_[i] + difference[i];
      march_.field.evaluate(moved_.data(), out, true);
      for (size_t i = 0; i < moved_.size(); ++i) out[i] -= value_[i];
    });
  }
  void close() override {
    if (is_alive_) track.close();
  }
  // The nudged solution may blow up, or leave f's domain, where the true one does not.
  bool yield() override { return std::exchange(is_alive_, false); }

 private:
  March& march_;
  Vector point_, value_, moved_;
  bool is_alive_ = true;
};

}  // namespace fdefast::collocation
