needs: [cooperative_matrix, float16, subgroups]
axes:
  tile:
    - {tile_m: 128, tile_n: 128, tile_k: 64, grid_m: 2, grid_n: 4, slices: 1, depth: 1}
    - {tile_m: 64, tile_n: 64, tile_k: 64, grid_m: 2, grid_n: 2, slices: 2, depth: 2}
    - {tile_m: 32, tile_n: 32, tile_k: 128, grid_m: 1, grid_n: 1, slices: 8, depth: 2}
    - {tile_m: 32, tile_n: 32, tile_k: 32, grid_m: 2, grid_n: 2, slices: 1, depth: 2}
