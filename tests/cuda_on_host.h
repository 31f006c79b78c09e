// Runs a CUDA kernel on the host. Blocks go one after another, and a block's threads are
// coroutines that take turns between barriers, last thread first in every other block. A missing
// barrier therefore gives a wrong result every time, where a GPU might get away with it.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
using std::max;
using std::min;

struct Coordinates {
  unsigned x = 1, y = 1, z = 1;
};
static Coordinates threadIdx, blockIdx, blockDim, gridDim;

inline void atomicAdd(float* place, float value) { *place += value; }
inline void atomicOr(unsigned long long* place, unsigned long long value) { *place |= value; }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }

inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline float half_bits_to_float(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31  ? (fraction ? NAN : INFINITY)
               : exponent == 0 ? ldexpf(fraction, -24)
                               : ldexpf(1024 + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// Positive halves rise with their bits, so a search finds the nearest.
inline unsigned short float_to_half_bits(float value) {
  if (value != value) return 0x7e00;
  unsigned short low = 0;
  for (int bit = 1 << 14; bit; bit >>= 1)
    if (half_bits_to_float(low | bit) <= fabsf(value)) low |= bit;
  float middle = (half_bits_to_float(low) + half_bits_to_float(low + 1)) / 2;
  low += fabsf(value) > middle || (fabsf(value) == middle && low % 2);
  return low | signbit(value) << 15;
}

namespace host {
struct Thread {
  ucontext_t context;
  bool finished;
  char stack[32768];
};
static std::vector<Thread> threads;
static ucontext_t scheduler;
static std::function<void()> kernel;

static void run_thread() {
  kernel();
  threads[threadIdx.x].finished = true;
}

static void run_block(bool backwards) {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack;
    thread.context.uc_stack.ss_size = sizeof thread.stack;
    thread.context.uc_link = &scheduler;
    thread.finished = false;
    makecontext(&thread.context, run_thread, 0);
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned turn = 0; turn < blockDim.x; turn++) {
      threadIdx.x = backwards ? blockDim.x - 1 - turn : turn;
      Thread& thread = threads[threadIdx.x];
      if (!thread.finished) swapcontext(&scheduler, &thread.context);
      waiting |= !thread.finished;
    }
  }
}

template <class T>
constexpr char kind = std::is_pointer_v<T>       ? 'u'
                      : std::is_same_v<T, int>   ? 'i'
                      : std::is_same_v<T, float> ? 'f'
                                                 : '?';

template <class... Types, size_t... places>
void call(void (*function)(Types...), void** values, std::index_sequence<places...>) {
  function(*static_cast<Types*>(values[places])...);
}

// Refuses arguments whose NumPy kinds differ from the kernel's signature.
template <class... Types>
bool launch(void (*function)(Types...), const unsigned* shape, void** values, const char* kinds) {
  if (std::string{kind<Types>...} != kinds) return false;
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim.x = shape[3];
  threads.resize(blockDim.x);
  kernel = [=] { call(function, values, std::index_sequence_for<Types...>()); };
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        run_block((blockIdx.x + blockIdx.y + blockIdx.z) % 2);
  return true;
}
}  // namespace host

inline void __syncthreads() { swapcontext(&host::threads[threadIdx.x].context, &host::scheduler); }

#define HOST_ENTRY(name)                                                                 \
  extern "C" bool host_##name(const unsigned* shape, void** values, const char* kinds) { \
    return host::launch(name, shape, values, kinds);                                     \
  }
