// How the solver reaches f, and the way to an f that is called. program_field.h has the other.
#pragma once

#include "collocation/nodes.h"

namespace fdefast::collocation {

class Field {
 public:
  // Stage arrays, with a row for each point.
  virtual void evaluate(const Points& points, const double* y, double* out) = 0;

 protected:
  ~Field() = default;
};

// Vector-Jacobian products of f, for the adjoint.
class ReverseField {
 public:
  // `index` names the panel: twice its number, plus one for the check.
  virtual void linearise(const Nodes& nodes, const Points& points, const double* y,
                         int64_t index) = 0;
  // out = J^T seed. The final product of a panel also reaches the gradients of f's tensors.
  virtual void product(const double* seed, double* out, bool final) = 0;

 protected:
  ~ReverseField() = default;
};

// Points with their states, and the weight of each in a sum.
struct Rule {
  const Nodes* nodes;  // null for a lone point
  const Points* points;
  const double *y, *weights;
};

// Sums of vector-Jacobian products with one seed, over rules that would give zero if the products
// were polynomials in time.
class Integrand {
 public:
  // The rules are on the nodes of the solution, of the check, and of the panel before. `out` gets
  // the sum for the state. The largest entry of the sum for each tensor is kept for the caller.
  virtual void quadrature_error(int64_t panel, const Rule (&rules)[3], const double* seed,
                                double* out) = 0;

 protected:
  ~Integrand() = default;
};

// The arrays through which a called f gets its arguments and returns its values.
struct Mailbox {
  double *points, *weights, *given, *values;

  Mailbox(Call& call, int64_t count)
      : points(call.optional<double>("points", sizeof(Points) / sizeof(double))),
        weights(call.optional<double>("weights", 3 * kMostStages)),
        given(call.optional<double>("given", count)),
        values(call.optional<double>("values", count)) {}

  void post(const Points& current) const { std::memcpy(points, &current, sizeof(Points)); }
};

class CalledField final : public Field, public ReverseField, public Integrand {
 public:
  CalledField(Crew& crew, const Mailbox& mailbox, Columns columns)
      : crew_(crew), mailbox_(mailbox), count_(columns.count()), n_(columns.stride()) {}

  void evaluate(const Points& points, const double* y, double* out) override {
    mailbox_.post(points);
    exchange(kEvaluate, points.count, y, out);
  }
  void linearise(const Nodes&, const Points& points, const double*, int64_t index) override {
    rows_ = points.count;
    index_ = index;
  }
  void product(const double* seed, double* out, bool final) override {
    exchange(final ? kFinalProduct : kProduct, rows_, seed, out);
  }
  void quadrature_error(int64_t panel, const Rule (&rules)[3], const double* seed,
                        double* out) override {
    for (int k = 0; k < 3; ++k)
      std::copy_n(rules[k].weights, kMostStages, mailbox_.weights + k * kMostStages);
    index_ = panel;
    exchange(kQuadratureError, 1, seed, out);
  }

  void exchange(Request request, int rows, const double* in, double* out) {
    for (int i = 0; i < rows; ++i) std::copy_n(in + i * n_, count_, mailbox_.given + i * count_);
    ask(crew_, request, index_);
    for (int i = 0; out && i < rows; ++i)
      std::copy_n(mailbox_.values + i * count_, count_, out + i * n_);
  }

 private:
  Crew& crew_;
  const Mailbox& mailbox_;
  const size_t count_, n_;
  int rows_ = 0;
  int64_t index_ = 0;
};

}  // namespace fdefast::collocation
