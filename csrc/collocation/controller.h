// The length of the next step, from the error of the last, relative to the tolerance.
//
// This is the controller of Radau IIA codes (Hairer and Wanner, IV.8). An error grows like
// h^order, and Gustafsson's predictive rule carries the trend of its constant forward. That lets
// the steps grow geometrically away from a singularity.
#pragma once

#include "collocation/plan.h"

namespace fdefast::collocation {

class StepController {
 public:
  StepController(const Tuning& tuning, int stages) : tuning_(tuning), order_(stages - 0.5) {}

  // Forgets the trend, where a singularity breaks it.
  void restart() { accepted_ = rejected_ = {}; }

  double after_acceptance(double h, double error) {
    constexpr double kGeometric = 1.5;  // slower growth is seldom a trend that lasts
    double factor = ideal_factor(error, order_);
    if (rejected_.h) {
      factor = lesser(factor, 1.0);
    } else if (accepted_.h) {
      // An error far below the target says little of the trend.
      const double least = std::pow(tuning_.most_factor, -order_);
      const double growth = h / accepted_.h;
      const double trend =
          growth * std::pow(greater(accepted_.error, least) / greater(error, least), 1 / order_);
      factor *= growth > kGeometric ? trend : lesser(trend, 1.0);
    }
    accepted_ = {h, error}, rejected_ = {};
    return h * std::clamp(factor, tuning_.least_factor, tuning_.most_factor);
  }

  // At a singularity the error falls far more slowly than h^order. Two rejections show how fast.
  double after_rejection(double h, double error) {
    constexpr double kSingularOrder = 1.5, kLeastOrder = 0.1, kMostFactor = 0.8;
    const bool is_singular = !accepted_.h;
    double order = is_singular ? kSingularOrder : order_;
    if (rejected_.h && rejected_.error < kInfinity) {
      order = std::log(rejected_.error / error) / std::log(rejected_.h / h);
      order = std::clamp(order, kLeastOrder, order_);
    }
    rejected_ = {h, error};
    // No step has to be retaken there, so it is safe to overshoot.
    const double least = std::pow(tuning_.least_factor, !is_singular        ? 1
                                                        : error < kInfinity ? 6
                                                                            : 2);
    return h * std::clamp(ideal_factor(error, order), least, kMostFactor);
  }

 private:
  struct Attempt {
    double h = 0, error = 0;
  };

  double ideal_factor(double error, double order) const {
    return std::pow(tuning_.target_error / error, 1 / order);
  }

  const Tuning& tuning_;
  const double order_;
  Attempt accepted_, rejected_;  // the last of each; h is 0 where there is none
};

}  // namespace fdefast::collocation
