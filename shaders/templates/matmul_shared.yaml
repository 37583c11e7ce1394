axes:
  tile:
    - {tile_m: 128, tile_n: 128, tile_k: 16, grid_m: 16, grid_n: 16, slices: 1, depth: 1}
    - {tile_m: 64, tile_n: 64, tile_k: 16, grid_m: 8, grid_n: 16, slices: 1, depth: 1}
    - {tile_m: 32, tile_n: 32, tile_k: 32, grid_m: 8, grid_n: 8, slices: 2, depth: 2}
