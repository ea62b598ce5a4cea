// out = bias + a @ b for each member of a batch, summed in float32. Strides are in elements, and out is contiguous in n.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#pragma GCC optimize("fp-contract=fast")

#ifdef __AVX512F__
constexpr int LANES = 16, VECTORS = 4;
#else
constexpr int LANES = 8, VECTORS = 2;
#endif
// A tile of ROWS x COLUMNS sums fills the registers, and a panel of DEPTH x COLUMNS of b the first-level cache.
constexpr int ROWS = 6, COLUMNS = LANES * VECTORS, DEPTH = 128;
typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

template <int V>
static inline void tile(const float* a, int64_t a_m, int64_t a_k, const float* panel, int depth, int rows, int columns,
                        const float* start, int64_t start_m, float* out, int64_t out_m) {
  Vector sums[ROWS][V] = {};
  const float* row[ROWS];
  for (int i = 0; i < ROWS; i++) row[i] = a + std::min(i, rows - 1) * a_m;
  for (int k = 0; k < depth; k++) {
    const Vector* b = (const Vector*)(panel + k * COLUMNS);
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) sums[i][v] += row[i][k * a_k] * b[v];
  }
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; i++) {
    if (i >= rows) break;
    if (columns == V * LANES) {
#pragma GCC unroll 4
      for (int v = 0; v < V; v++)
        ((Vector*)(out + i * out_m))[v] = start ? sums[i][v] + ((const Vector*)(start + i * start_m))[v] : sums[i][v];
    } else {
      float whole[V * LANES];
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) ((Vector*)whole)[v] = sums[i][v];
      for (int j = 0; j < columns; j++) out[i * out_m + j] = whole[j] + (start ? start[i * start_m + j] : 0);
    }
  }
}

static inline void pack(const float* b, int64_t b_k, int64_t b_n, int depth, int columns, float* panel) {
  if (columns % LANES)
    for (int k = 0; k < depth; k++) *(Vector*)(panel + k * COLUMNS + columns / LANES * LANES) = Vector{};
  if (b_n == 1 && columns == COLUMNS) {
    for (int k = 0; k < depth; k++) std::memcpy(panel + k * COLUMNS, b + k * b_k, COLUMNS * 4);
    return;
  }
  // A transposed b, such as a linear layer's weight, is turned in blocks of four by four.
  const int turned_n = b_k == 1 ? columns / 4 * 4 : 0, turned_k = depth / 4 * 4;
  for (int j = 0; j < turned_n; j += 4)
    for (int k = 0; k < turned_k; k += 4) {
      Four x[4];
      for (int i = 0; i < 4; i++) x[i] = *(const Four*)(b + (j + i) * b_n + k);
      for (int i = 0; i < 4; i++) *(Four*)(panel + (k + i) * COLUMNS + j) = Four{x[0][i], x[1][i], x[2][i], x[3][i]};
    }
  for (int k = 0; k < depth; k++)
    for (int j = k < turned_k ? turned_n : 0; j < columns; j++) panel[k * COLUMNS + j] = b[k * b_k + j * b_n];
}

// Where one side is a single row or column, a tile would be mostly empty.
static inline void dots(const float* rows, int64_t stride, int64_t count, const float* x, int64_t depth,
                        const float* start, int64_t start_step, float* out, int64_t out_step) {
  const int64_t whole = depth / LANES * LANES;
  for (int64_t i = 0; i < count; i++, rows += stride) {
    Vector sums = {};
    for (int64_t k = 0; k < whole; k += LANES) sums += *(const Vector*)(rows + k) * *(const Vector*)(x + k);
    Four few = {};
    for (int v = 0; v < LANES / 4; v++) few += ((const Four*)&sums)[v];
    float sum = (few[0] + few[1]) + (few[2] + few[3]);
    for (int64_t k = whole; k < depth; k++) sum += rows[k] * x[k];
    out[i * out_step] = start ? sum + start[i * start_step] : sum;
  }
}

static void multiply(const float* a, const float* b, const float* bias, float* out, int64_t m, int64_t n, int64_t depth,
                     int64_t a_m, int64_t a_k, int64_t b_k, int64_t b_n, int64_t bias_m, int64_t out_m) {
  if (a_k == 1 && b_k == 1 && n == 1) return dots(a, a_m, m, b, depth, bias, bias_m, out, out_m);
  if (a_k == 1 && b_k == 1 && m == 1) return dots(b, b_n, n, a, depth, bias, 1, out, 1);
  alignas(64) float panel[DEPTH * COLUMNS];
  for (int64_t k = 0; k < depth; k += DEPTH)
    for (int64_t j = 0; j < n; j += COLUMNS) {
      const int deep = std::min<int64_t>(DEPTH, depth - k), columns = std::min<int64_t>(COLUMNS, n - j);
      pack(b + k * b_k + j * b_n, b_k, b_n, deep, columns, panel);
      const int vectors = (columns + LANES - 1) / LANES;
      const auto sum = vectors == 1 ? tile<1> : vectors == 2 ? tile<2> : vectors == 3 ? tile<3> : tile<4>;
      for (int64_t r = 0; r < m; r += ROWS) {
        float* to = out + r * out_m + j;
        const float* start = k ? to : bias ? bias + r * bias_m + j : nullptr;
        sum(a + r * a_m + k * a_k, a_m, a_k, panel, deep, std::min<int64_t>(ROWS, m - r), columns, start,
            k ? out_m : bias_m, to, out_m);
      }
    }
}

// A bfloat16 is the upper half of a float32.
typedef uint16_t Halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

static float* room(int which, int64_t size) {
  thread_local std::vector<float> rooms[4];
  if (rooms[which].size() < size_t(size + 2 * LANES)) rooms[which].resize(size + 2 * LANES);
  return rooms[which].data() + -uintptr_t(rooms[which].data()) / 4 % LANES;
}

// The copy has the same strides, so ``span`` reaches from the first element to the last.
static const float* widened(const uint16_t* x, int64_t span, int which) {
  float* to = room(which, span);
  int64_t i = 0;
  for (; i + LANES <= span; i += LANES) *(Bits*)(to + i) = __builtin_convertvector(*(const Halves*)(x + i), Bits) << 16;
  Halves rest = {};
  std::memcpy(&rest, x + i, (span - i) * 2);
  *(Bits*)(to + i) = __builtin_convertvector(rest, Bits) << 16;
  return to;
}

// To the nearest, and in a tie to the even one.
static inline void round_into(const float* x, int64_t count, uint16_t* to) {
  for (int64_t i = 0; i < count; i += LANES) {
    const Bits bits = *(const Bits*)(x + i), nan = Bits{} + 0x7fc0;
    const Bits upper = (bits & 0x7fffffff) > 0x7f800000 ? nan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Halves halves = __builtin_convertvector(upper, Halves);
    if (i + LANES <= count) *(Halves*)(to + i) = halves;
    else std::memcpy(to + i, &halves, (count - i) * 2);
  }
}

extern "C" void kernel(const void* a, const void* b, const void* bias, void* out, int64_t is_bfloat16, int64_t has_bias,
                       int64_t members, int64_t m, int64_t n, int64_t depth, int64_t a_i, int64_t a_m, int64_t a_k,
                       int64_t b_i, int64_t b_k, int64_t b_n, int64_t bias_i, int64_t bias_m, int64_t out_i,
                       int64_t out_m) {
  for (int64_t i = 0; i < members; i++) {
    if (!is_bfloat16) {
      multiply((const float*)a + i * a_i, (const float*)b + i * b_i, has_bias ? (const float*)bias + i * bias_i : nullptr,
               (float*)out + i * out_i, m, n, depth, a_m, a_k, b_k, b_n, bias_m, out_m);
      continue;
    }
    float* sums = room(3, m * n);
    multiply(widened((const uint16_t*)a + i * a_i, (m - 1) * a_m + (depth - 1) * a_k + 1, 0),
             widened((const uint16_t*)b + i * b_i, (depth - 1) * b_k + (n - 1) * b_n + 1, 1),
             has_bias ? widened((const uint16_t*)bias + i * bias_i, (m - 1) * bias_m + n, 2) : nullptr, sums, m, n, depth,
             a_m, a_k, b_k, b_n, bias_m, n);
    for (int64_t r = 0; r < m; r++) round_into(sums + r * n, n, (uint16_t*)out + i * out_i + r * out_m);
  }
}
