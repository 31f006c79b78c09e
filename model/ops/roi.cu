// RoI max pooling (Girshick 2015) and RoIAlign (He et al. 2017) on channels-last feature maps.
// A block handles one bin of one RoI, and its threads share out the channels, so that
// neighbouring threads touch neighbouring memory.

// The 16-bit types are only widened and narrowed. That spares CUDA's headers, which a machine
// with only a driver lacks.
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
__device__ inline unsigned short float_to_half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(Float16 x) { return half_bits_to_float(x.bits); }
__device__ inline float widen(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }

__device__ inline void narrow(float x, float& to) { to = x; }
__device__ inline void narrow(float x, Float16& to) { to.bits = float_to_half_bits(x); }
__device__ inline void narrow(float x, BFloat16& to) {
  unsigned bits = __float_as_uint(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest even
}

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

constexpr int LEVELS = 4, SAMPLES = 2, LEVEL_CELLS = 14;

template <class T>
struct Map {
  T* cells;  // [B, H, W, C]
  int height, width;
};

// Along one axis of a bin: the cell on either side of each sample, and their shares of the bin.
struct Taps {
  int cell[2 * SAMPLES];
  float share[2 * SAMPLES];
};

__device__ inline Taps bin_taps(float low, float high, float scale, bool aligned, int bin, int size,
                                int cells) {
  float start = low * scale - 0.5f * aligned, extent = high * scale - 0.5f * aligned - start;
  if (!aligned) extent = fmaxf(extent, 1);
  Taps taps;
  for (int i = 0; i < SAMPLES; i++) {
    float at = start + (bin * SAMPLES + i + 0.5f) / (size * SAMPLES) * extent;
    float weight = at >= -1 && at <= cells ? 1.0f / SAMPLES : 0;
    at = fminf(fmaxf(at, 0), cells - 1);
    int before = at;
    taps.cell[2 * i] = before, taps.cell[2 * i + 1] = min(before + 1, cells - 1);
    taps.share[2 * i] = (1 - (at - before)) * weight, taps.share[2 * i + 1] = (at - before) * weight;
  }
  // In a small bin, the two samples share cells. Each cell is then touched only once.
  for (int i = 1; i < 2 * SAMPLES; i++)
    for (int j = 0; j < i; j++)
      if (taps.cell[j] == taps.cell[i]) taps.share[j] += taps.share[i], taps.share[i] = 0;
  return taps;
}

// This block's bin, on the pyramid level that suits its RoI. Grid: as above.
template <class T>
struct Bin {
  T* cells;
  long long first, row, column;  // where its channels start among the bins; steps in the map
  Taps xs, ys;

  __device__ Bin(Map<T> m0, Map<T> m1, Map<T> m2, Map<T> m3, int levels, int channels, int size,
                 const float* rois, float scale, bool aligned) {
    long long bin = (long long)blockIdx.y * gridDim.x + blockIdx.x;
    const float* roi = rois + bin / (size * size) * 4;
    float area = (roi[2] - roi[0]) * (roi[3] - roi[1]) * (scale * scale);
    int level = 0;
    for (int i = 1; i < LEVELS; i++)
      level += i < levels && area >= (LEVEL_CELLS << i) * (LEVEL_CELLS << i);
    Map<T> map = level == 0 ? m0 : level == 1 ? m1 : level == 2 ? m2 : m3;
    scale /= 1 << level;
    first = bin * channels, column = channels, row = map.width * column;
    cells = map.cells + blockIdx.y * (map.height * row);
    xs = bin_taps(roi[0], roi[2], scale, aligned, blockIdx.x % size, size, map.width);
    ys = bin_taps(roi[1], roi[3], scale, aligned, blockIdx.x / size % size, size, map.height);
  }

  template <class Visit>
  __device__ void each_cell(Visit visit) const {
    for (int y = 0; y < 2 * SAMPLES; y++)
      for (int x = 0; x < 2 * SAMPLES; x++)
        if (float share = ys.share[y] * xs.share[x])
          visit(cells + ys.cell[y] * row + xs.cell[x] * column, share);
  }
};

template <int N, class T>
__device__ void align(const Bin<const T>& bin, int channels, T* pooled) {
  for (int channel = threadIdx.x * N; channel < channels; channel += blockDim.x * N) {
    float sums[N] = {};
    bin.each_cell([&](const T* cell, float share) {
      auto values = *(const Pack<T, N>*)(cell + channel);
      for (int i = 0; i < N; i++) sums[i] += share * widen(values.at[i]);
    });
    Pack<T, N> result;
    for (int i = 0; i < N; i++) narrow(sums[i], result.at[i]);
    *(Pack<T, N>*)(pooled + bin.first + channel) = result;
  }
}

template <class T>
__device__ void unalign(const Bin<float>& bin, int channels, const T* grad_pooled) {
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    float grad = widen(grad_pooled[bin.first + channel]);
    bin.each_cell([&](float* cell, float share) { atomicAdd(cell + channel, share * grad); });
  }
}

#define PYRAMID(T)                                                                          \
  T *c0, int h0, int w0, T *c1, int h1, int w1, T *c2, int h2, int w2, T *c3, int h3, int w3, \
      int levels, int channels, int size, const float *rois, float scale, int aligned
#define BIN(T)                                                                                 \
  Bin<T>({c0, h0, w0}, {c1, h1, w1}, {c2, h2, w2}, {c3, h3, w3}, levels, channels, size, rois, \
         scale, aligned)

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
  }                                                                                             \
  extern "C" __global__ void roi_align_##dtype(PYRAMID(const T), T* pooled) {                   \
    auto bin = BIN(const T);                                                                    \
    if (channels % 4 == 0 && (unsigned long long)bin.cells % (4 * sizeof(T)) == 0)              \
      align<4>(bin, channels, pooled);                                                          \
    else                                                                                        \
      align<1>(bin, channels, pooled);                                                          \
  }                                                                                             \
  extern "C" __global__ void roi_unalign_##dtype(PYRAMID(float), const T* grad_pooled) {        \
    unalign(BIN(float), channels, grad_pooled);                                                 \
  }

KERNELS(float32, float)
KERNELS(float16, Float16)
KERNELS(bfloat16, BFloat16)
