// Which entries of a large Jacobian are not zero, found from values of f alone.
#pragma once

#include <numeric>

#include "collocation/basics.h"

namespace fdefast::collocation {

using Indices = std::vector<int>;

// The places of a square matrix's entries, row by row. They are symmetric, and include the
// diagonal.
struct Pattern {
  Indices starts{0}, columns;
  Indices mirror;  // for the entry (i, j), the index of (j, i)

  int size() const { return int(starts.size()) - 1; }
  int entries() const { return int(columns.size()); }

  template <class F>
  void each_in_row(int i, F body) const {
    for (int entry = starts[i]; entry < starts[i + 1]; ++entry) body(entry, columns[entry]);
  }

  void end_row() { starts.push_back(entries()); }

  // Makes a pattern of rows that are in any order, and may repeat entries or lack their mirrors.
  void symmetrise() {
    const int n = size();
    Indices ends(n + 1), both(2 * columns.size() + n);
    auto each_pair = [&](auto body) {
      for (int i = 0; i < n; ++i) {
        body(i, i);
        each_in_row(i, [&](int, int j) { body(i, j), body(j, i); });
      }
    };
    each_pair([&](int i, int) { ++ends[i + 1]; });
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    each_pair([&](int i, int j) { both[ends[i]++] = j; });
    *this = {};
    for (int i = 0; i < n; ++i) {
      const auto first = both.begin() + (i ? ends[i - 1] : 0), last = both.begin() + ends[i];
      std::sort(first, last);
      columns.insert(columns.end(), first, std::unique(first, last));
      end_row();
    }
    Indices next = starts;
    for (int j : columns) mirror.push_back(next[j]++);
  }
};

// Classes of columns that share no row, so that one difference of f gives all of their entries.
inline std::vector<Indices> colour(const Pattern& pattern, const Progress& progress) {
  std::vector<Indices> classes;
  Indices colours(pattern.size()), barred_for;
  for (int j = 0; j < pattern.size(); ++j) {
    progress.poll_at(j);
    pattern.each_in_row(j, [&](int, int i) {
      pattern.each_in_row(i, [&](int, int other) {
        if (other < j) barred_for[colours[other]] = j;
      });
    });
    size_t own = 0;
    while (own < classes.size() && barred_for[own] == j) ++own;
    if (own == classes.size()) classes.emplace_back(), barred_for.push_back(-1);
    classes[colours[j] = own].push_back(j);
  }
  return classes;
}

// Group testing. The columns are cut into blocks, and each row keeps a list of the blocks on which
// it may depend. In a round, the blocks are halved and thrown into a few buckets at random, and f
// is evaluated once with each bucket's columns shifted. A row forgets the blocks whose bucket has
// not moved it. With d entries in a row that takes O(d log n) evaluations, however they are
// numbered.
class PatternSearch {
 public:
  // Rows and columns with more entries than this keep only their diagonal.
  static constexpr int kMostEntries = 96;

  bool is_complete = true;  // or else weak or dense couplings have been left out

  // respond(shift, out) gives the change in f for a stage array. Each node serves one bucket.
  using Respond = std::function<void(const double* shift, double* out)>;

  // Column j is shifted by up to `shifts[j]`.
  PatternSearch(Columns columns, int s, const Vector& shifts, Respond respond,
                const Progress& progress)
      : progress_(progress),
        count_(columns.count()),
        s_(s),
        n_(columns.stride()),
        shifts_(shifts),
        respond_(std::move(respond)) {}

  // The result includes the entries of `known`.
  Pattern run(const Pattern& known) {
    int level = 0;  // a block has 2^level columns
    while (blocks(level) > kFirstBlocks) ++level;
    for (int i = 0; i < count_; ++i) lists_.columns.push_back(0), lists_.end_row();
    test(level, kFirstBlocks, kFirstBlocks);
    while (level > 0 && is_promising()) test(--level, 2, buckets());
    // Single columns are tested again, to be rid of the wrong ones.
    int rounds = count_ > kFirstBlocks ? kMostLastRounds : 0;
    for (int before = 0; rounds-- > 0 && lists_.entries() != before && is_promising();) {
      before = lists_.entries();
      test(0, 1, buckets());
    }
    return without_hubs(known);
  }

 private:
  static constexpr int kFirstBlocks = 32, kLeastBuckets = 16;
  static constexpr int kBucketsPerEntry = 5;  // above 2, wrong blocks die faster than they split
  static constexpr int kMostLastRounds = 12;
  static constexpr int kMostMeanEntries = 64;
  static constexpr double kMostMoves = 1 << 27;
  // In a row that nearly all buckets move, an entry counts if it is this far above their lower
  // quartile. So a stencil shows beside a weak coupling of everything, as through a mean.
  static constexpr double kStandsOut = 16;

  int blocks(int level) const { return ((count_ - 1) >> level) + 1; }
  int buckets() const {
    return round_up(std::clamp(kBucketsPerEntry * most_moved_, kLeastBuckets, 4 * kMostEntries),
                    s_);
  }

  // Gives up where nothing stands out, or too much.
  bool is_promising() {
    if (lists_.entries() > double(kMostMeanEntries) * count_ ||
        double(buckets()) * count_ > kMostMoves) {
      lists_.columns.clear(), lists_.starts.assign(count_ + 1, 0);
      is_complete = false;
    }
    return lists_.entries() > 0;
  }

  // One round, in which each listed block is replaced by its `parts`.
  void test(int level, int parts, int buckets) {
    Indices bucket_of(blocks(level));
    for (int block = 0; block < blocks(level); ++block)
      bucket_of[block] = blocks(level) <= buckets ? block : int(uniform() * buckets);
    measure(level, bucket_of, buckets);
    Pattern kept;
    kept.columns.reserve(lists_.columns.size());
    most_moved_ = 0;
    for (int i = 0; i < count_; ++i) {
      progress_.poll_at(i);
      const double* moves = &moves_[size_t(i) * buckets];
      const double floor = background(moves, lesser(buckets, blocks(level)));
      lists_.each_in_row(i, [&](int, int whole) {
        for (int part = whole * parts; part < lesser((whole + 1) * parts, blocks(level)); ++part) {
          if (moves[bucket_of[part]] > floor) kept.columns.push_back(part);
        }
      });
      const int listed = kept.entries() - kept.starts.back();
      if (listed > 2 * kMostEntries) kept.columns.resize(kept.starts.back()), is_complete = false;
      if (listed > most_moved_ && listed <= 2 * kMostEntries) {
        const int moved =
            std::count_if(moves, moves + buckets, [&](double x) { return x > floor; });
        most_moved_ = greater(most_moved_, moved);
      }
      kept.end_row();
    }
    lists_ = std::move(kept);
  }

  // The sizes of the shifts are random, so that those of a stencil do not cancel.
  void measure(int level, const Indices& bucket_of, int buckets) {
    grow(moves_, size_t(count_) * buckets, progress_);
    shift_.resize(s_ * n_), response_.resize(s_ * n_);
    for (int first = 0; first < buckets; first += s_) {
      const int nodes = lesser(s_, buckets - first);
      std::fill(shift_.begin(), shift_.end(), 0);
      for (int j = 0; j < count_; ++j) {
        const int node = bucket_of[j >> level] - first;
        if (0 <= node && node < nodes)
          shift_[node * n_ + j] = shifts_[j] * (0.25 + 0.75 * uniform());
      }
      respond_(shift_.data(), response_.data());
      for (int i = 0; i < count_; ++i) {
        for (int node = 0; node < nodes; ++node)
          moves_[size_t(i) * buckets + first + node] = std::abs(response_[node * n_ + i]);
      }
    }
  }

  double background(const double* moves, int buckets) {
    if (count_ <= kFirstBlocks || std::count(moves, moves + buckets, 0.0) > buckets / 4) return 0;
    is_complete = false;
    sorted_.assign(moves, moves + buckets);
    std::nth_element(sorted_.begin(), sorted_.begin() + buckets / 4, sorted_.end());
    return kStandsOut * sorted_[buckets / 4];
  }

  // One column on which all rows depend would leave no two columns with the same colour.
  Pattern without_hubs(const Pattern& known) {
    Indices dependents(count_);
    for (int j : lists_.columns) ++dependents[j];
    Pattern result;
    for (int i = 0; i < count_; ++i) {
      const bool is_hub = lists_.starts[i + 1] - lists_.starts[i] > kMostEntries;
      lists_.each_in_row(i, [&](int, int j) {
        if (is_hub || dependents[j] > kMostEntries) return void(is_complete = false);
        result.columns.push_back(j);
      });
      if (known.size()) known.each_in_row(i, [&](int, int j) { result.columns.push_back(j); });
      result.end_row();
    }
    progress_.poll();
    result.symmetrise();
    progress_.poll();
    return result;
  }

  double uniform() { return (next_random(random_) + 1) / 2; }

  const Progress& progress_;
  const int count_, s_;
  const size_t n_;
  const Vector& shifts_;
  const Respond respond_;
  Pattern lists_;       // of blocks, and not symmetric
  int most_moved_ = 0;  // buckets, in one row of the last round
  uint32_t random_ = 1;
  Vector moves_;  // [row][bucket]
  Vector shift_, response_, sorted_;
};

}  // namespace fdefast::collocation
