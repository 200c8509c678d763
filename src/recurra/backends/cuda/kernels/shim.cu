// All that the kernels use of the GPU beyond plain C++. It needs no header of the toolkit.
// A host build names, in RECURRA_SHIM, a header with the same functions.

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };
struct alignas(16) Quad { unsigned word[4]; };
struct Mailbox { unsigned long long state; };  // PTX's mbarrier, in shared memory

#ifdef RECURRA_SHIM
#include RECURRA_SHIM
#else

#define DEVICE __device__ __forceinline__
#define CONSTEXPR __host__ __device__ constexpr
#define KERNEL(arguments) \
  extern "C" __global__ void __launch_bounds__(THREADS, 1) \
  recurra_kernel(const __grid_constant__ Arguments arguments)

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE int pass_index() { return blockIdx.y; }
DEVICE unsigned cycles() { return clock(); }  // this multiprocessor's; it wraps around
DEVICE void trap() { __trap(); }

DEVICE char* shared_memory() {
  extern __shared__ Quad dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

DEVICE void block_barrier() { __syncthreads(); }
DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// The same value, made such that the compilers keep it in a register. They would read an argument
// again at each use, and the time loop would wait for it. All threads of a warp must call these.
DEVICE unsigned pinned(unsigned value) { return __shfl_xor_sync(~0u, value, 0); }

DEVICE char* pinned(char* address) {
  const unsigned long long bits = __cvta_generic_to_global(address);
  const unsigned long long high = pinned(unsigned(bits >> 32));
  return static_cast<char*>(__cvta_global_to_generic(high << 32 | pinned(unsigned(bits))));
}

DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

DEVICE unsigned shared_address(const void* local) { return __cvta_generic_to_shared(local); }

// The place, in block `rank` of the cluster, that `local` has in this block.
DEVICE unsigned remote_address(const void* local, int rank) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(remote) : "r"(shared_address(local)), "r"(rank));
  return remote;
}

// A mailbox counts the bytes that other blocks send. Its phases are numbered from 0, and each ends
// once one thread has said how many bytes to expect, and they have come. A cluster barrier must lie
// between opening it and any sending.
DEVICE void mailbox_open(Mailbox* box) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               :: "r"(shared_address(box)) : "memory");
}

DEVICE void mailbox_expect(Mailbox* box, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(box)), "r"(bytes) : "memory");
}

DEVICE void mailbox_send(Mailbox* box, char* to, int rank, Quad value) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
      "[%0], {%1, %2, %3, %4}, [%5];"
      :: "r"(remote_address(to, rank)), "r"(value.word[0]), "r"(value.word[1]), "r"(value.word[2]),
         "r"(value.word[3]), "r"(remote_address(box, rank)) : "memory");
}

// Whether the latest phase of this parity has ended. It may sleep a little first.
DEVICE bool mailbox_poll(Mailbox* box, int parity) {
  int ended;
  asm volatile("{ .reg .pred p;"
               "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
               "  selp.b32 %0, 1, 0, p; }"
               : "=r"(ended) : "r"(shared_address(box)), "r"(parity) : "memory");
  return ended;
}

// Adds 1 to a counter in global memory. Who polls the sum sees the writes that came before.
DEVICE void grid_signal(unsigned* counter) {
  asm volatile("fence.acq_rel.gpu; red.relaxed.gpu.global.add.u32 [%0], 1;"
               :: "l"(counter) : "memory");
}

DEVICE unsigned grid_poll(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Reads global memory from L2, since L1 may hold what was there before another block wrote.
DEVICE Quad grid_load(const Quad* from) {
  Quad value;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "l"(from) : "memory");
  return value;
}

DEVICE float grid_load(const float* from) {
  float value;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(from) : "memory");
  return value;
}

// sums[16 x 8] += A[16 x 8 words] B[8 words x 8], by one warp. A word is two 16-bit numbers or one
// of TF32; the first argument only names the type. With g = lane / 4 and q = lane % 4, a lane has
//   a0 = A[g][q]   a1 = A[g + 8][q]   a2 = A[g][q + 4]   a3 = A[g + 8][q + 4]
//   b0 = B[q][g]   b1 = B[q + 4][g]   sums[i] = sums[g + i / 2 * 8][2 * q + i % 2]
#define DEFINE_MMA(Type, shape, type) \
  DEVICE void mma(Type, float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, \
                  unsigned b0, unsigned b1) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 " \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
  }
DEFINE_MMA(Half, "m16n8k16", "f16")
DEFINE_MMA(BFloat, "m16n8k16", "bf16")
DEFINE_MMA(float, "m16n8k8", "tf32")

DEVICE float as_float(unsigned bits) { return __uint_as_float(bits); }
DEVICE unsigned as_bits(float value) { return __float_as_uint(value); }

DEVICE float widen(Half number) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(number.bits));
  return value;
}

DEVICE void round_into(Half& to, float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
}

DEVICE void round_into(BFloat& to, float value) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
}

// `mma` would cut the low bits off, which biases every sum toward zero.
DEVICE float round_to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return as_float(bits);
}

// Flushing spares the tests for subnormal numbers, and makes the lower tail end cleanly in 0.
DEVICE float sigmoid(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
  return result;
}

#endif
