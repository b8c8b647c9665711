// An order of elimination with little fill: nested dissection by level sets.
//
// The middle level of a breadth-first search cuts a graph in two. The parts are ordered first, in
// the same way, and that separator last. On an n x n grid the factors get O(n^2 log n) entries.
#pragma once

#include "collocation/pattern.h"

namespace fdefast::collocation {

class Dissection {
 public:
  // A separator, or a part that is not cut. It comes straight after the subtrees of its children.
  struct Node {
    int first, size;  // in `order`
    int children;
  };

  Indices order;
  std::vector<Node> nodes;

  Dissection(const Pattern& pattern, const Progress& progress)
      : pattern_(pattern), progress_(progress), visits_(pattern.size()), levels_(pattern.size()) {
    Indices all(pattern.size());
    std::iota(all.begin(), all.end(), 0);
    dissect(all);
  }

 private:
  static constexpr int kUncut = 4;  // vertices, up to which a cut saves less than it costs
  static constexpr int kOrdered = std::numeric_limits<int>::max();

  // Returns the number of connected parts that the unordered ones among these vertices form.
  int dissect(const Indices& vertices) {
    int parts = 0;
    Indices part, separator;
    for (int vertex : vertices) {
      if (visits_[vertex] == kOrdered) continue;
      search_from(vertex, part);
      if (part.size() > kUncut) search_from(part.back(), part);  // from a far end
      progress_.poll_after(part.size());
      find_separator(part, separator);
      for (int own : separator) visits_[own] = kOrdered;
      const int children = separator.size() < part.size() ? dissect(part) : 0;
      nodes.push_back({int(order.size()), int(separator.size()), children});
      order.insert(order.end(), separator.begin(), separator.end());
      ++parts;
    }
    return parts;
  }

  void search_from(int root, Indices& reached) {
    reached.assign(1, root);
    visits_[root] = ++searches_, levels_[root] = 0;
    for (size_t k = 0; k < reached.size(); ++k) {
      const int level = levels_[reached[k]] + 1;
      pattern_.each_in_row(reached[k], [&](int, int next) {
        if (visits_[next] >= searches_) return;
        visits_[next] = searches_, levels_[next] = level;
        reached.push_back(next);
      });
    }
  }

  // Those of the middle level that touch the next.
  void find_separator(const Indices& part, Indices& separator) const {
    const int depth = levels_[part.back()];
    if (part.size() <= kUncut || depth < 2) return void(separator = part);
    const int middle = std::clamp(levels_[part[part.size() / 2]], 1, depth - 1);
    separator.clear();
    for (int vertex : part) {
      if (levels_[vertex] != middle) continue;
      bool touches = false;
      pattern_.each_in_row(vertex, [&](int, int next) {
        touches |= visits_[next] == searches_ && levels_[next] > middle;
      });
      if (touches) separator.push_back(vertex);
    }
  }

  const Pattern& pattern_;
  const Progress& progress_;
  Indices visits_;  // for each vertex, the last search that reached it
  Indices levels_;
  int searches_ = 0;
};

}  // namespace fdefast::collocation
