// The functions of kernels/shim.cu, for the host.

#include "machine.h"

#define DEVICE inline
#define CONSTEXPR constexpr
#define KERNEL(arguments) \
  static void kernel(const Arguments&); \
  extern "C" const int argument_bytes = sizeof(Arguments), launch_bound = THREADS; \
  extern "C" void entry(const void* given) { kernel(*static_cast<const Arguments*>(given)); } \
  static void kernel(const Arguments& arguments)

extern "C" float fabsf(float), sqrtf(float), expf(float), expm1f(float), logf(float), log1pf(float),
    sinf(float), cosf(float), tanhf(float), ldexpf(float, int), rintf(float), floorf(float),
    erff(float), atanf(float);

inline int thread_index() { return context.thread; }
inline int block_index() { return context.block; }
inline int block_count() { return context.blocks; }
inline int pass_index() { return context.pass; }
inline char* shared_memory() { return context.shared; }
inline void trap() { machine_fail("the kernel trapped"); }
inline void block_barrier() { machine_block_barrier(); }
inline unsigned cycles() { return machine_cycles(); }
inline void cluster_barrier() { machine_cluster_barrier(); }
inline void mailbox_open(Mailbox* box) { machine_open(box); }
inline void mailbox_expect(Mailbox* box, int bytes) { machine_expect(box, bytes); }
inline bool mailbox_poll(Mailbox* box, int parity) { return machine_receive(box, parity), true; }
inline void grid_signal(unsigned* counter) { ++*counter; }
inline unsigned grid_poll(const unsigned* counter) { return machine_pause(), *counter; }

template <class Number>
Number* aligned(Number* address) {
  if (reinterpret_cast<unsigned long>(address) % sizeof(Number)) machine_fail("misaligned address");
  return address;
}

template <class Number>
Number grid_load(const Number* from) { return *aligned(from); }

inline void mailbox_send(Mailbox* box, char* to, int rank, Quad value) {
  aligned(reinterpret_cast<Quad*>(to));
  machine_send(box, to, rank, &value);
}

inline float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned as_bits(float value) { return __builtin_bit_cast(unsigned, value); }

inline float shuffle_xor(float value, int mask) {
  return as_float(machine_warp_exchange({{as_bits(value)}})[(context.thread ^ mask) % 32].word[0]);
}

inline unsigned pinned(unsigned value) { return value; }
inline char* pinned(char* address) { return address; }

inline float widen(Half number) {
  const int exponent = number.bits >> 10 & 31, fraction = number.bits & 1023;
  const int wide_exponent = exponent == 31 ? 255 : exponent + 112;
  const float size =
      exponent ? as_float(wide_exponent << 23 | fraction << 13) : fraction * 0x1p-24f;
  return number.bits >> 15 ? -size : size;
}

inline void round_into(Half& to, float value) {
  const unsigned sign = as_bits(value) >> 31 << 15, size = as_bits(fabsf(value));
  if (value != value) to.bits = 0x7FFF;
  else if (fabsf(value) >= 65520) to.bits = sign | 0x7C00;
  else if (fabsf(value) < 0x1p-14f) to.bits = sign | unsigned(rintf(fabsf(value) * 0x1p24f));
  else to.bits = sign | (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
}

inline void round_into(BFloat& to, float value) {
  const unsigned bits = as_bits(value);
  to.bits = value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float round_to_tf32(float value) {
  return value != value ? value : as_float((as_bits(value) + 0x1000) & ~0x1FFFu);
}

inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

inline float dot(Half, unsigned a, unsigned b) {
  const auto part = [](unsigned word) { return widen(Half{static_cast<unsigned short>(word)}); };
  return part(a) * part(b) + part(a >> 16) * part(b >> 16);
}
inline float dot(BFloat, unsigned a, unsigned b) {
  return as_float(a << 16) * as_float(b << 16) + as_float(a & ~0xFFFFu) * as_float(b & ~0xFFFFu);
}
inline float dot(float, unsigned a, unsigned b) {
  return as_float(a & ~0x1FFFu) * as_float(b & ~0x1FFFu);
}

template <class Type>
void mma(Type, float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
         unsigned b1) {
  const Lane* lanes = machine_warp_exchange({{a0, a1, a2, a3, b0, b1}});
  const int lane = context.thread % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k)
      sums[i] += dot(Type{}, lanes[row % 8 * 4 + k % 4].word[row / 8 + k / 4 * 2],
                     lanes[column * 4 + k % 4].word[4 + k / 4]);
  }
}
