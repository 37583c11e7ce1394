axes:
  tile:  # in blocks of 4; matmul_frame.glsl explains the rest
    - {tile_m: 32, tile_n: 32, tile_k: 8, grid_m: 16, grid_n: 16, slices: 1, depth: 1}
    - {tile_m: 16, tile_n: 16, tile_k: 16, grid_m: 8, grid_n: 16, slices: 4, depth: 1}
    - {tile_m: 16, tile_n: 16, tile_k: 4, grid_m: 8, grid_n: 16, slices: 1, depth: 1}
    - {tile_m: 16, tile_n: 8, tile_k: 8, grid_m: 8, grid_n: 8, slices: 4, depth: 2}
    - {tile_m: 16, tile_n: 8, tile_k: 4, grid_m: 16, grid_n: 8, slices: 1, depth: 1}
    - {tile_m: 8, tile_n: 8, tile_k: 16, grid_m: 8, grid_n: 8, slices: 4, depth: 2}
    - {tile_m: 8, tile_n: 8, tile_k: 8, grid_m: 8, grid_n: 8, slices: 2, depth: 2}
    - {tile_m: 4, tile_n: 8, tile_k: 32, grid_m: 4, grid_n: 8, slices: 8, depth: 2}
    - {tile_m: 4, tile_n: 4, tile_k: 32, grid_m: 4, grid_n: 4, slices: 16, depth: 2}
    - {tile_m: 16, tile_n: 16, tile_k: 8, grid_m: 8, grid_n: 8, slices: 2, depth: 1}
    - {tile_m: 16, tile_n: 16, tile_k: 4, grid_m: 16, grid_n: 16, slices: 1, depth: 1, lean: true}
    - {tile_m: 16, tile_n: 32, tile_k: 4, grid_m: 16, grid_n: 16, slices: 1, depth: 1, lean: true}
    - {tile_m: 8, tile_n: 8, tile_k: 8, grid_m: 8, grid_n: 8, slices: 2, depth: 1, lean: true}
