// The Mittag-Leffler kernel as an op of the machine.
#include "core/machine.h"
#include "core/mittag_leffler.h"

namespace fdefast {

template <class T>
void run_mittag_leffler(const Team& team, const Instruction& in, T* registers) {
  using namespace mittag_leffler;
  constexpr int kChunk = 256;  // arguments that share the cost of tabulating the nodes
  const int part = int(in.op) - int(Op::kMittagLeffler);
  const int32_t operands[] = {in.a, in.b, in.c};
  alignas(64) NodeTable table;
  Team alone{0, 1, reinterpret_cast<uint8_t*>(&table), nullptr, team.crew};
  double given[3][kChunk], results[Kernel<true>::kOutputs * kChunk];
  const double *z = given[0], *alpha = given[1], *beta = given[2];
  for (int first = 0; first < in.size; first += kChunk) {
    const int count = lesser(kChunk, in.size - first);
    for (int k = 0; k < 3; ++k) {
      const bool is_uniform = in.uniform >> k & 1;
      for (int i = 0; i < count; ++i)
        given[k][i] = registers[operands[k] + (is_uniform ? 0 : first + i)];
    }
    if (part == kValue) {
      Kernel<false>(count, z, alpha, beta, results)(alone);
    } else {
      Kernel<true>(count, z, alpha, beta, results)(alone);
    }
    const double* wanted = results + (part == kValue ? 0 : part - kByZ) * count;
    for (int i = 0; i < count; ++i) {
      // The ranges that fdefast.mittag_leffler accepts; orders that vary may leave them.
      const bool is_valid = alpha[i] > 0 && alpha[i] <= 10 && beta[i] >= -5 && beta[i] <= 100;
      registers[in.out + first + i] = T(is_valid ? wanted[i] : kNan);
    }
  }
}

template void run_mittag_leffler(const Team&, const Instruction&, float*);
template void run_mittag_leffler(const Team&, const Instruction&, double*);

}  // namespace fdefast
