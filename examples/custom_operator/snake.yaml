groups: ceil_div(out_numel, threads * each)
axes:
  dtype: [float32, float16]
  threads: [128]
  each: [4, 1]
