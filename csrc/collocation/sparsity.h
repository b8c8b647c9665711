// What a solution and its check share of a sparse f: its pattern, and the factors of I - J gamma.
#pragma once

#include <optional>

#include "collocation/equations.h"
#include "collocation/sparse_lu.h"

namespace fdefast::collocation {

class Sparsity {
 public:
  const Progress& progress;
  bool can_widen = false;  // the caller can start again with f in double
  Pattern pattern;
  std::vector<Indices> colours;
  int searches = 0;
  bool is_complete = false;  // the pattern has all of f's entries
  bool has_grown = false;    // in the last search
  bool is_filled = false;

  double norm = 0;  // of the latest Jacobian: the largest sum of magnitudes in a row

  explicit Sparsity(const Progress& progress) : progress(progress) {}

  // Takes every entry in the blocks of that size along the diagonal, as a last resort.
  void fill_in(int count, int block) {
    Pattern full;
    colours.assign(block, {});
    for (int i = 0; i < count; ++i) {
      const int first = i - i % block;
      for (int j = first; j < first + block; ++j)
        full.columns.push_back(j), full.mirror.push_back(j * block + i - first);
      full.end_row();
      colours[i - first].push_back(i);
    }
    is_filled = true, is_complete = false;
    adopt(std::move(full));
  }

  void search(PatternSearch search) {
    Pattern found = search.run(pattern);
    ++searches, is_complete = search.is_complete;
    has_grown = found.entries() > pattern.entries();
    if (!has_grown) return;
    adopt(std::move(found));
    colours = colour(pattern, progress);
  }

  bool has_factors() const { return !gamma_.empty(); }
  const Vector& gamma() const { return gamma_; }  // of the factors, for each column

  bool is_exact_for(const Vector& gamma) const { return !diagonal_.size() && gamma == gamma_; }

  // Factors anew where that pays. Old factors only cost more iterations, so they are kept until
  // they have done as much work as they took, unless gamma has moved very far. jacobian(entry) is
  // J, and `is_new` says whether that has changed. Returns whether it factored.
  template <class F>
  bool update(const Vector& gamma, bool is_new, F jacobian) {
    double drift = has_factors() && !is_stale_ ? 1 : kInfinity;
    for (size_t c = 0; c < gamma_.size(); ++c)
      drift = greater(drift, greater(gamma[c] / gamma_[c], gamma_[c] / gamma[c]));
    if (drift < kMostDrift && (spent_ < lu_->work || (drift < kFreeDrift && !is_new))) return false;
    gamma_ = gamma, spent_ = 0, is_stale_ = false;
    Vector matrix;
    matrix.reserve(pattern.entries());
    for (int i = 0; i < pattern.size(); ++i) {
      pattern.each_in_row(i, [&](int entry, int j) {
        if (i == j || !diagonal_.size()) matrix.push_back((i == j) - jacobian(entry) * gamma[j]);
      });
    }
    lu_->factor(matrix);
    return true;
  }

  // Makes the next update factor.
  void drop_factors() { is_stale_ = true; }

  const Indices& place() const { return lu_->place; }

  // x = (I - J gamma)^-1 x, as in SparseLu::solve.
  void solve(Packs& x) {
    progress.poll();
    lu_->solve(x.data());
    spent_ += lu_->entries;
  }

 private:
  // Factors by which gamma may be off: at next to no cost, and at most.
  static constexpr double kFreeDrift = 2, kMostDrift = 8;
  // Of the factors over the pattern's entries. A graph with more has no small cuts, and
  // diffusion on such a graph is well served by the diagonal alone.
  static constexpr size_t kMostFill = 100;

  void adopt(Pattern found) {
    pattern = std::move(found), diagonal_ = {};
    lu_.emplace(pattern, progress);
    gamma_.clear();
    if (lu_->entries <= lesser<size_t>(kMostFill * pattern.entries(), kMostFactorEntries)) return;
    for (int i = 0; i < pattern.size(); ++i) diagonal_.end_row();
    diagonal_.symmetrise();
    lu_.emplace(diagonal_, progress);
  }

  Pattern diagonal_;  // empty, unless it alone is factored
  std::optional<SparseLu> lu_;
  Vector gamma_;
  bool is_stale_ = false;
  double spent_ = 0;  // on solves with these factors
};

}  // namespace fdefast::collocation
