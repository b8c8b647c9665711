// Chooses the panels of a solve and steps through them.
#pragma once

#include "collocation/defects.h"
#include "collocation/jumps.h"
#include "collocation/plan.h"

namespace fdefast::collocation {

// Something that the panels must resolve beside the solution.
class Companion {
 public:
  // Its error, relative to its tolerance, on a panel that the solution has passed.
  virtual double attempt(const Panel& panel) = 0;
  virtual void close() = 0;
  // It has brought the solve to a halt. False if it can yield no further.
  virtual bool yield() = 0;
  // How far from the solution's last state it evaluates the nudged f, if it does.
  virtual const double* shift() const { return nullptr; }
  virtual double longest_step() const { return kInfinity; }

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
  Defects defects;

  March(const Plan& plan, Crew& crew, Field& field, int64_t first_row, int rows, bool wants_slopes)
      : plan(plan),
        columns{rows, plan.width},
        field(field),
        scheme(plan.method, plan.orders_from(first_row), columns.count(), wants_slopes),
        track(scheme, scheme.order_of),
        solver(scheme, columns, plan.habits(false)),
        defects(scheme, solver, columns, plan.eps),
        crew_(crew),
        absolute_(track.n),
        sizes_(track.n) {}

  // Calls accept(panel) on each panel that stands. `track` must have its start and slope.
  void run(Companion* companion, const std::function<void(const Panel&)>& accept) {
    companion_ = companion;
    track.begin();
    plan.steps ? run_fixed(accept) : run_adaptive(accept);
  }

  double rtol() const { return greater(kSafety * plan.rtol, 2 * plan.eps); }

  // Solves the current panel for an open track with the solution's columns. `rounding` is how
  // closely each column can be known.
  bool converges(Track& own, const std::function<void(const double*, double*)>& f,
                 const Vector& rounding) {
    // The iteration's errors add up over the panels.
    const double share = plan.steps ? 1 : std::clamp(panel_.h / plan.method.span, 1e-3, 5e-2);
    for (size_t c = 0; c < own.n; ++c) {
      absolute_[c] = (&own == &track) * share * kSafety * plan.atol + 0.1 * rounding[c];
      sizes_[c] = greater(track.peak[c], 0.01 * defects.noise[c] / plan.eps);
    }
    return solver.solve({f, own.known.data(), own.states.data(), own.k.data(), own.y(),
                         own.peak.data(), absolute_.data(), greater(share * rtol(), plan.eps),
                         sizes_.data()});
  }

  // Of such a track, relative to its tolerance.
  double error(Track& own) {
    return error(own, rtol(), defects.of_roughness(own, panel_, continues_));
  }

  bool follows_singularity() const { return panel_.start == singular_at_; }

  // The solution's Track::order_slope on the current panel.
  const double* order_slopes() {
    order_slopes_.resize(track.k.size());
    if (!std::exchange(has_order_slopes_, true)) track.order_slope(order_slopes_.data());
    return order_slopes_.data();
  }

  double error(Track& own, double tolerance, const double* extra) const {
    // On the first panel the solution is singular, and its coefficients fall off slowly.
    return own.error(tolerance, extra, relief_) * (follows_singularity() ? 3 : 1);
  }

 private:
  static constexpr double kSafety = 0.4;
  static constexpr int kMostForced = 40, kPatience = 2000;
  static constexpr int kCalledWatch = 4000, kCompiledWatch = 200000;  // values of f between looks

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
      if (companion_) h = lesser(h, companion_->longest_step());
      h = lesser(greater(h, floor), plan.max_step);
      const double left = stop->offset - t;
      const double end = left <= 1.001 * h ? stop->offset : t + lesser(h, left / 2);
      const bool arrives = end == stop->offset;
      const bool is_last = arrives && stop + 1 == plan.stops + plan.stop_count;
      const bool at_floor = h <= floor || left <= floor;
      wish = rejected_h ? wish : h;
      if (arrives || left / 2 < h)
        h = end - t;  // otherwise unrounded, so that it can grow from the floor
      const double error = attempt(t, is_last ? kInfinity : end, end - t, *stop);

      watch_for_jumps(t);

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
      // Early on, a column that starts at zero has not reached its size.
      if ((is_last || index_ % kPatience == 0) && track.has_drifted(plan.rtol, plan.atol))
        throw Failure{kRounded, end};
      if (is_last) return;
      if (is_crawling(h)) companion_->yield();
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
    has_order_slopes_ = false;
    const double own = solution_error();
    struggles_ = own > 1 ? struggles_ + 1 : 0;
    minds_noise_ |= struggles_ > 1 || index_ > 30;
    const double other = own <= 1 && companion_ ? companion_->attempt(panel_) : 0;
    if (greater(own, other) > 1) companion_objects_ = other > own;
    companion_leads_ = other > 10 * own;
    waits_for_companion_ = own > 1 && companion_;
    return greater(own, other);
  }

  double solution_error() {
    auto f = [&](const double* y, double* out) { field.evaluate(y, out, false); };
    if (is_lenient_) allow_rounding();
    track.open(panel_, nullptr);
    if (!converges(track, f, defects.noise)) return kInfinity;
    if (plan.steps) return 0;
    if (minds_noise_) defects.measure_noise(track, rtol(), f);
    for (size_t c = 0; c < track.n; ++c) track.slack[c] = kSafety * plan.atol + defects.noise[c];
    return error(track);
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

  // Whether the companion has kept the steps short and even for long, as noise in f does. Kinks
  // make short steps too, but of all sizes.
  bool is_crawling(double h) {
    const bool is_even = 0.1 * crawl_h_ < h && h < 10 * crawl_h_;
    if (!companion_leads_ || !is_even || h > 1e-5 * plan.method.span)
      crawl_h_ = h, crawl_steps_ = 0;
    return ++crawl_steps_ > 200;
  }

  // Every jump costs a search. Gives up where f jumps with y, time after time, and the end is far.
  void watch_for_jumps(double t) {
    const int64_t values = (solver.evaluations - watched_evaluations_) * scheme.s;
    if (values < (plan.called ? kCalledWatch : kCompiledWatch)) return;
    const bool is_slow = plan.method.span - t > 12 * (t - watched_at_);
    watched_evaluations_ = solver.evaluations, watched_at_ = t;
    const double* shift = companion_objects_ ? companion_->shift() : nullptr;
    strikes_ =
        is_slow && jumps_with_state(field, track, shift, plan.eps, rtol()) ? strikes_ + 1 : 0;
    if (strikes_ >= 2 && companion_) companion_->yield();
    if (strikes_ == 5) throw Failure{kJumpy, t};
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

  // Rounding that depends on t alone escapes measure_noise.
  void allow_rounding() {
    for (int first = 0; first < columns.count(); first += columns.width) {
      const double* peaks = &track.peak[first];
      const double noise = 16 * plan.eps * *std::max_element(peaks, peaks + columns.width);
      for (int i = 0; i < columns.width; ++i) {
        if (peaks[i] < 100 * noise) defects.noise[first + i] = noise;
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
  bool minds_noise_ = false, has_order_slopes_ = false;
  bool companion_leads_ = false;
  double crawl_h_ = 0, watched_at_ = 0;
  int64_t watched_evaluations_ = 0;
  int crawl_steps_ = 0, strikes_ = 0;
  int struggles_ = 0;  // rejections in a row
  Vector order_slopes_, absolute_, sizes_, relief_, calm_peak_;
};

}  // namespace fdefast::collocation
