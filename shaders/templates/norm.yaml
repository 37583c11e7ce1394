axes:
  exchange:
    - {shuffle: true, needs: [subgroups]}
    - {shuffle: false}
  lanes: [4, 16, 32, 64, 128]  # threads that share one row
