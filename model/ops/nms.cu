// Greedy non-maximum suppression of many groups of boxes at once, with no trip to the host.
// Each group's boxes are sorted best first, and only its first counts[group] are real.

typedef unsigned long long Bits;
constexpr int WORD = 64;  // boxes to a word of bits

struct alignas(16) Box {
  float x1, y1, x2, y2;
};

__device__ inline float area(Box box) { return (box.x2 - box.x1) * (box.y2 - box.y1); }

__device__ inline bool overlaps(Box a, Box b, float threshold) {
  float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1);
  float height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
  if (width <= 0 || height <= 0) return false;
  float shared = width * height;
  return shared / (area(a) + area(b) - shared) > threshold;
}

// Bit j of masks[group][i] says that box i would suppress the later box j.
// Words before i's own are never read, so they are not written.
// Grid: (groups, words, words). Block: WORD threads, a row each.
extern "C" __global__ void nms_masks(const Box* boxes, const int* counts, int n, float threshold,
                                     Bits* masks) {
  long long group = blockIdx.x;
  int count = counts[group], words = gridDim.y;
  int row = blockIdx.y * WORD + threadIdx.x, first_column = blockIdx.z * WORD;
  if (blockIdx.z < blockIdx.y || first_column >= count) return;

  __shared__ Box columns[WORD];
  boxes += group * n;
  int width = min(count - first_column, WORD);
  if ((int)threadIdx.x < width) columns[threadIdx.x] = boxes[first_column + threadIdx.x];
  __syncthreads();
  if (row >= count) return;

  Box box = boxes[row];
  Bits bits = 0;
  for (int j = max(row + 1 - first_column, 0); j < width; j++)
    if (overlaps(box, columns[j], threshold)) bits |= 1ULL << j;
  masks[(group * n + row) * words + blockIdx.z] = bits;
}

// Walks a group a word at a time, and writes the positions of its first `limit` survivors to
// kept[group], which arrives filled with -1. Grid: (groups). Block: at least WORD threads.
extern "C" __global__ void nms_scan(const Bits* masks, const int* counts, int n, int words,
                                    int limit, int* kept) {
  long long group = blockIdx.x;
  int count = counts[group], thread = threadIdx.x;
  masks += group * n * words;
  kept += group * limit;

  __shared__ Bits own_word[WORD];
  __shared__ Bits suppressed;
  __shared__ int n_kept;
  if (thread == 0) suppressed = 0, n_kept = 0;
  __syncthreads();

  for (int word = 0; word * WORD < count && n_kept < limit; word++) {
    int first = word * WORD, width = min(count - first, WORD);

    // Together: which of these boxes do the survivors so far suppress?
    Bits bits = 0;
    for (int k = thread; k < n_kept; k += blockDim.x)
      bits |= masks[(long long)kept[k] * words + word];
    if (bits) atomicOr(&suppressed, bits);
    if (thread < width) own_word[thread] = masks[(long long)(first + thread) * words + word];
    __syncthreads();

    // In order: each box still standing survives, and suppresses others of this word.
    if (thread == 0) {
      Bits standing = ~suppressed & (~0ULL >> (WORD - width));
      int k = n_kept;
      while (standing && k < limit) {
        int j = __ffsll(standing) - 1;
        kept[k++] = first + j;
        standing &= ~(own_word[j] | 1ULL << j);
      }
      suppressed = 0, n_kept = k;
    }
    __syncthreads();
  }
}
