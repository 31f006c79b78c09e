// RoI max pooling (Girshick 2015) on channels-last feature maps.
// A block handles one bin of one RoI, and its threads share out the channels, so that
// neighbouring threads touch neighbouring memory.

// Pooling only compares and copies, so the 16-bit types need no more than a widening. That
// spares CUDA's headers, which a machine with only a driver lacks.
struct Float16 {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

#ifdef __CUDA_ARCH__
__device__ inline float half_bits_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#endif

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(Float16 x) { return half_bits_to_float(x.bits); }
__device__ inline float widen(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }

struct Span {
  int begin, end;
};

// The cells that one of `size` bins covers along an axis. The RoI includes its last cell.
__device__ inline Span bin_span(float low, float high, float scale, int bin, int size, int cells) {
  int first = roundf(low * scale), last = roundf(high * scale);
  float step = (float)max(last - first + 1, 1) / (float)size;
  int begin = first + (int)floorf(bin * step), end = first + (int)ceilf((bin + 1) * step);
  return {min(max(begin, 0), cells), min(max(end, 0), cells)};
}

// N neighbouring channels, which move to or from memory in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

// features [B, H, W, C] and rois [B, R, 4] give pooled and winners [B, R, size, size, C].
// A winner is the cell y * W + x that held the first maximum, or -1 in an empty bin.
// Grid: (R * size * size, B).
template <int N, class T>
__device__ void pool(const T* features, const float* rois, int height, int width, int channels,
                     int size, float scale, T* pooled, int* winners) {
  long long bin = (long long)blockIdx.y * gridDim.x + blockIdx.x;
  const float* roi = rois + bin / (size * size) * 4;
  Span xs = bin_span(roi[0], roi[2], scale, blockIdx.x % size, size, width);
  Span ys = bin_span(roi[1], roi[3], scale, blockIdx.x / size % size, size, height);
  features += (long long)blockIdx.y * height * width * channels;

  for (int channel = threadIdx.x * N; channel < channels; channel += blockDim.x * N) {
    Pack<T, N> best = {};
    Pack<int, N> winner;
    for (int i = 0; i < N; i++) winner.at[i] = -1;
    for (int y = ys.begin; y < ys.end; y++)
      for (int cell = y * width + xs.begin; cell < y * width + xs.end; cell++) {
        auto values = *(const Pack<T, N>*)(features + (long long)cell * channels + channel);
        for (int i = 0; i < N; i++)
          if (winner.at[i] < 0 || widen(values.at[i]) > widen(best.at[i]))
            best.at[i] = values.at[i], winner.at[i] = cell;
      }
    *(Pack<T, N>*)(pooled + bin * channels + channel) = best;
    *(Pack<int, N>*)(winners + bin * channels + channel) = winner;
  }
}

// Adds each bin's gradient to its winner in grad_features [B, cells, C], which is float
// whatever T is: a sum in 16 bits would lose the small terms. Grid: as above.
template <class T>
__device__ void unpool(const T* grad_pooled, const int* winners, int cells, int channels,
                       float* grad_features) {
  long long bin = (long long)blockIdx.y * gridDim.x + blockIdx.x;
  grad_features += (long long)blockIdx.y * cells * channels;
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    long long winner = winners[bin * channels + channel];
    float grad = widen(grad_pooled[bin * channels + channel]);
    if (winner >= 0) atomicAdd(grad_features + winner * channels + channel, grad);
  }
}

#define KERNELS(dtype, T)                                                                       \
  extern "C" __global__ void roi_pool_##dtype(const T* features, const float* rois, int height, \
                                              int width, int channels, int size, float scale,   \
                                              T* pooled, int* winners) {                        \
    if (channels % 4 == 0 && (unsigned long long)features % 16 == 0)                            \
      pool<4>(features, rois, height, width, channels, size, scale, pooled, winners);           \
    else                                                                                        \
      pool<1>(features, rois, height, width, channels, size, scale, pooled, winners);           \
  }                                                                                             \
  extern "C" __global__ void roi_unpool_##dtype(const T* grad_pooled, const int* winners,       \
                                                int cells, int channels, float* grad_features) {\
    unpool(grad_pooled, winners, cells, channels, grad_features);                               \
  }

KERNELS(float32, float)
KERNELS(float16, Float16)
KERNELS(bfloat16, BFloat16)
