/* c += a x b, for square matrices of n rows. n is a multiple of every tile size. */

// EVOLVE-BLOCK-START
#define ORDER jki
#define TILE 2
// EVOLVE-BLOCK-END

#define ijk i, j, k
#define ikj i, k, j
#define jik j, i, k
#define jki j, k, i
#define kij k, i, j
#define kji k, j, i

#define TILES(x) for (int x##0 = 0; x##0 < n; x##0 += TILE)
#define INSIDE(x) for (int x = x##0; x < x##0 + TILE; x++)
#define NEST(x, y, z) TILES(x) TILES(y) TILES(z) INSIDE(x) INSIDE(y) INSIDE(z)
#define LOOPS(order) NEST(order)

void matmul(int n, const float *restrict a, const float *restrict b, float *restrict c) {
    LOOPS(ORDER) c[i * n + j] += a[i * n + k] * b[k * n + j];
}
