description: Make a matrix multiplication faster.
target: 7
timeout: 1m
choices:
  ORDER: [ijk, ikj, jik, jki, kij, kji]
  TILE: [2, 4, 8, 16, 32, 64]
