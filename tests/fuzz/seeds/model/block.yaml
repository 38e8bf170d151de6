# comment
- name: a
  shape:
  - 3
  dtype: bfloat16
