// out = bias + a @ b for each member of a batch, in float32. Strides are in elements, and out is contiguous in n.
#include <algorithm>
#include <cstdint>
#include <cstring>

#pragma GCC optimize("fp-contract=fast")

#ifdef __AVX512F__
constexpr int LANES = 16, VECTORS = 4;
#else
constexpr int LANES = 8, VECTORS = 2;
#endif
// A tile of ROWS x COLUMNS sums fills the registers, and a panel of DEPTH x COLUMNS of b the first-level cache.
constexpr int ROWS = 6, COLUMNS = LANES * VECTORS, DEPTH = 128;
typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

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
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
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

extern "C" void kernel(const float* a, const float* b, const float* bias, float* out, int64_t has_bias,
                       int64_t members, int64_t m, int64_t n, int64_t depth, int64_t a_i, int64_t a_m, int64_t a_k,
                       int64_t b_i, int64_t b_k, int64_t b_n, int64_t bias_i, int64_t bias_m, int64_t out_i,
                       int64_t out_m) {
  alignas(64) float panel[DEPTH * COLUMNS];
  for (int64_t i = 0; i < members; i++)
    for (int64_t k = 0; k < depth; k += DEPTH)
      for (int64_t j = 0; j < n; j += COLUMNS) {
        const int deep = std::min<int64_t>(DEPTH, depth - k), columns = std::min<int64_t>(COLUMNS, n - j);
        pack(b + i * b_i + k * b_k + j * b_n, b_k, b_n, deep, columns, panel);
        const int vectors = (columns + LANES - 1) / LANES;
        const auto multiply = vectors == 1 ? tile<1> : vectors == 2 ? tile<2> : vectors == 3 ? tile<3> : tile<4>;
        for (int64_t r = 0; r < m; r += ROWS) {
          float* to = out + i * out_i + r * out_m + j;
          const float* start = k ? to : has_bias ? bias + i * bias_i + r * bias_m + j : nullptr;
          multiply(a + i * a_i + r * a_m + k * a_k, a_m, a_k, panel, deep, std::min<int64_t>(ROWS, m - r), columns,
                   start, k ? out_m : bias_m, to, out_m);
        }
      }
}
