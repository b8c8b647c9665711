// The history sum over whole sequences on any grid, in time linear in their length.
//
// The modes of history_tables.h, in units of the shortest step, follow the samples from step to
// step. A strip of lanes holds the modes, and a group of series shares the exponentials of a step.
#pragma once

#include "core/causal_layout.h"

namespace fdefast {

template <class T>
class UnevenCausalSum {
 public:
  explicit UnevenCausalSum(Call& call)
      : data_(call),
        times_(call.array<double>("t", data_.steps + 1)),
        alpha_(call.array<double>("alpha", data_.orders)),
        unit_(call.real("h")),
        hats_(call.integer("rule") == kTrapezoid),
        slope_(call.integer("slope")) {
    const double range = call.real("span") / unit_;
    require(range >= 1 && range <= 1e100, "the grid's span is out of range for its shortest step");
    require(call.integer("rule") < kRules, "this rule needs an even grid");
    modes_ = HistoryTables<T>::modes_for(range);
    width_ = round_up(modes_, kStrip<double>);
    group_ = int(lesser<int64_t>(data_.series, kGroup));
    // A segment starts by adding up all earlier ones, which must not outweigh its own steps.
    const int64_t most =
        Team::kOnGpu ? int64_t(2 * std::sqrt(double(data_.steps))) : data_.steps / 2048;
    jobs_ = CausalJobs<T>(call, data_, group_, width_, data_.steps,
                          (Team::kOnGpu ? 16 : 1) * call.limits.workers, most);
  }

  Geometry geometry(const Limits& limits) const {
    const int64_t tasks =
        Team::kOnGpu ? 32 * limits.workers : spread(data_.output_count(), 1 << 10, limits).tasks;
    return {lesser(tasks, jobs_.count(data_.orders)), 32,
            int64_t((kState + group_) * width_ * sizeof(double))};
  }

  FDE_DEVICE void operator()(Team& team) const {
    double* rows = reinterpret_cast<double*>(team.shared);
    int64_t order = -1;
    Dual box;  // 1 / Gamma(a + 1)
    jobs_.each(team, data_.orders, [&](const Job& job) {
      const Dual a(alpha_[job.order], 1);
      if (order != job.order) {
        order = job.order;
        box = Closest(a, 1).lag_zero[kRectangle];
        write_modes(team, a, rows);
      }
      if (data_.adjoint) {
        sum_segment<true>(team, job, a, box, rows);
      } else {
        sum_segment<false>(team, job, a, box, rows);
      }
    });
  }

 private:
  using V = Pack<double>;
  using Job = typename CausalJobs<T>::Job;

  static constexpr int kGroup = 8;
  // Rows of shared memory: s_q, 1 / s_q, c_q, each mode's share of the hat that rises to the step's
  // sample, and the modes of each series. A member touches only its own columns.
  static constexpr int kRate = 0, kInverse = 1, kGain = 2, kRise = 3, kState = 4;

  // Over a step of length h, a mode decays, and gains these from samples at its two ends.
  struct Step {
    V decay, from_start, from_end;
  };

  FDE_DEVICE double part(Dual x) const { return slope_ ? x.slope : x.value; }

  FDE_DEVICE void write_modes(Team& team, Dual a, double* rows) const {
    const Dual scale = exp((a - 1) * std::log(unit_));
    auto write = [&](int q, double rate, Dual c) {
      rows[kRate * width_ + q] = rate / unit_;
      rows[kInverse * width_ + q] = unit_ / rate;
      rows[kGain * width_ + q] = part(c * scale);
    };
    Ladder<T>{modes_}.each(team, a, write);
    for (int q = team.rank; q < width_; q += team.size) {
      if (q >= modes_) write(q, 1, 0);
    }
  }

  FDE_DEVICE Step step_of(const double* rows, int q, double h, double inverse_h) const {
    const V z = load(rows + kRate * width_ + q) * h, inverse = load(rows + kInverse * width_ + q);
    const V lost = -math::expm1(-z), box = lost * inverse;
    if (!hats_) return {1 - lost, box, V{}};
    V series{};  // (z - lost) / z^2, which cancels for small z
    FDE_UNROLL
    for (int k = 11; k >= 2; --k) series = (1 - z * series) * (1.0 / k);
    const V rise = select(z < 0.1, series * h, (1 - box * inverse_h) * inverse);
    return {1 - lost, box - rise, rise};
  }

  // The grid's interval at step `m` in the order of work.
  template <bool Adjoint>
  FDE_DEVICE double interval(int64_t m) const {
    const int64_t n = Adjoint ? data_.steps - 1 - m : m;
    return times_[n + 1] - times_[n];
  }

  FDE_DEVICE double* totals(const Job& job, int s, int64_t segment) const {
    const int64_t series = job.order * data_.series + job.group * group_ + s;
    return jobs_.totals + (series * (jobs_.segments - 1) + segment) * width_;
  }

  // Sets the modes at the start of a segment.
  template <bool Adjoint>
  FDE_DEVICE void begin(Team& team, const Job& job, int members, double* rows) const {
    const int64_t length = jobs_.segment_length;
    team.each<double>(width_, [&](int q) {
      V modes[kGroup] = {}, rise{};
      for (int64_t k = 0; jobs_.sums && k < job.segment; ++k) {
        const int64_t first = Adjoint ? data_.steps - (k + 1) * length : k * length;
        const double span = times_[first + length] - times_[first];
        const V decay = math::exp(load(rows + kRate * width_ + q) * -span);
        FDE_UNROLL
        for (int s = 0; s < kGroup; ++s) {
          if (s < members) modes[s] = modes[s] * decay + load(totals(job, s, k) + q);
        }
      }
      FDE_UNROLL
      for (int s = 0; s < kGroup; ++s) {
        if (s < members) store(rows + (kState + s) * width_ + q, modes[s]);
      }
      if (!Adjoint && job.segment > 0) {
        const double h = interval<false>(job.segment * length - 1);
        rise = step_of(rows, q, h, 1 / h).from_end;
      }
      store(rows + kRise * width_ + q, rise);
    });
  }

  // Forward, with u = decay (mode + rise x): sum = c u, and mode = u + from_start x. The adjoint is
  // the transpose of that.
  template <bool Adjoint>
  FDE_DEVICE void advance(Team& team, int64_t m, int members, const double (&x)[kGroup],
                          V (&sums)[kGroup], double* rows) const {
    const double h = interval<Adjoint>(m), inverse_h = 1 / h;
    const bool rises = Adjoint && hats_ && m + 1 < data_.steps;
    const double before = rises ? interval<true>(m + 1) : 1, inverse_before = 1 / before;
    team.each<double>(width_, [&](int q) {
      const Step step = step_of(rows, q, h, inverse_h);
      const V gain = load(rows + kGain * width_ + q);
      const V rise = rises ? step_of(rows, q, before, inverse_before).from_end
                           : load(rows + kRise * width_ + q);
      if (!Adjoint) store(rows + kRise * width_ + q, step.from_end);
      double* state = rows + kState * width_ + q;
      FDE_UNROLL
      for (int s = 0; s < kGroup; ++s, state += width_) {
        if (s == members) break;
        const V mode = load(state), decayed = step.decay * (mode + (Adjoint ? gain : rise) * x[s]);
        sums[s] += Adjoint ? step.from_start * mode + rise * decayed : gain * decayed;
        store(state, Adjoint ? decayed : decayed + step.from_start * x[s]);
      }
    });
  }

  template <bool Adjoint>
  FDE_DEVICE void sum_segment(Team& team, const Job& job, Dual a, Dual box, double* rows) const {
    const int members = int(lesser<int64_t>(group_, data_.series - job.group * group_));
    int64_t input[kGroup], output[kGroup];
    FDE_UNROLL
    for (int s = 0; s < kGroup; ++s) {
      input[s] = data_.first_input(job.order, job.group * group_ + s);
      output[s] = data_.first_output(job.order, job.group * group_ + s);
      if (!Adjoint && jobs_.sums && job.segment == 0 && s < members && team.rank == 0)
        jobs_.output[output[s] - data_.inner] = 0;
    }
    begin<Adjoint>(team, job, members, rows);
    const Dual own = hats_ ? box * a / (a + 1) : box;  // a sample's weight over its own step, / h^a
    const int64_t end = lesser(data_.steps, (job.segment + 1) * jobs_.segment_length);
    for (int64_t m = job.segment * jobs_.segment_length; m < end; ++m) {
      const int64_t offset = m * data_.stride();
      const double h = interval<Adjoint>(m), factor = data_.of_slopes ? 1 / h : 1;
      double x[kGroup] = {};
      V sums[kGroup] = {};
      FDE_UNROLL
      for (int s = 0; s < kGroup; ++s) {
        if (s == members) break;
        const T* at = data_.input + input[s] + offset;
        x[s] = data_.takes_differences() ? (double(at[data_.inner]) - at[0]) * factor : at[0];
      }
      advance<Adjoint>(team, m, members, x, sums, rows);
      if (!jobs_.sums) continue;
      const double weight = part(own * exp(a * std::log(h)));
      FDE_UNROLL
      for (int s = 0; s < kGroup; ++s) {
        if (s == members) break;
        const double sum = sum_strip(team, sums[s]) + weight * x[s];
        if (team.rank == 0) jobs_.output[output[s] + offset] = T(Adjoint ? sum * factor : sum);
      }
    }
    for (int s = 0; !jobs_.sums && s < members; ++s) {
      team.each<double>(width_, [&](int q) {
        store(totals(job, s, job.segment) + q, load(rows + (kState + s) * width_ + q));
      });
    }
  }

  template <class AnyTeam>
  FDE_DEVICE static double sum_strip(const AnyTeam& team, V pack) {
    if constexpr (AnyTeam::kOnGpu) {
      return team.sum_over(kAbreast, pack);
    } else {
      return sum_lanes(pack);
    }
  }

  CausalSeries<T> data_;
  CausalJobs<T> jobs_;
  const double *times_, *alpha_;
  double unit_;
  bool hats_, slope_;
  int modes_, width_, group_;
};

}  // namespace fdefast
