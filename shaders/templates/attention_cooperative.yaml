needs: [cooperative_matrix, float16, subgroups]
axes:
  rows: [64, 32, 16]
  columns: [64, 32]
