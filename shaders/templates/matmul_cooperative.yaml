needs: [cooperative_matrix, float16, subgroups]
axes:
  tile:  # in blocks of one cooperative matrix; matmul_frame.glsl explains the rest
    - {tile_m: 8, tile_n: 8, tile_k: 4, grid_m: 2, grid_n: 4, slices: 1, depth: 1}
    - {tile_m: 8, tile_n: 4, tile_k: 4, grid_m: 4, grid_n: 2, slices: 1, depth: 2}
    - {tile_m: 4, tile_n: 4, tile_k: 8, grid_m: 2, grid_n: 2, slices: 4, depth: 2}
    - {tile_m: 4, tile_n: 2, tile_k: 4, grid_m: 4, grid_n: 1, slices: 2, depth: 2}
    - {tile_m: 4, tile_n: 2, tile_k: 2, grid_m: 4, grid_n: 1, slices: 1, depth: 1}
    - {tile_m: 2, tile_n: 4, tile_k: 4, grid_m: 1, grid_n: 2, slices: 2, depth: 2}
    - {tile_m: 2, tile_n: 3, tile_k: 8, grid_m: 1, grid_n: 1, slices: 8, depth: 3}
    - {tile_m: 2, tile_n: 3, tile_k: 4, grid_m: 2, grid_n: 1, slices: 2, depth: 2}
    - {tile_m: 2, tile_n: 2, tile_k: 16, grid_m: 1, grid_n: 1, slices: 8, depth: 2}
    - {tile_m: 2, tile_n: 2, tile_k: 8, grid_m: 2, grid_n: 1, slices: 4, depth: 2}
    - {tile_m: 1, tile_n: 2, tile_k: 16, grid_m: 1, grid_n: 1, slices: 8, depth: 2}
    - {tile_m: 1, tile_n: 1, tile_k: 32, grid_m: 1, grid_n: 1, slices: 16, depth: 2}
    - {tile_m: 1, tile_n: 1, tile_k: 16, grid_m: 1, grid_n: 1, slices: 8, depth: 3}
    - {tile_m: 1, tile_n: 1, tile_k: 8, grid_m: 1, grid_n: 1, slices: 4, depth: 3}
    - {tile_m: 4, tile_n: 3, tile_k: 8, grid_m: 2, grid_n: 1, slices: 4, depth: 2}
    - {tile_m: 4, tile_n: 2, tile_k: 8, grid_m: 2, grid_n: 1, slices: 4, depth: 3}
