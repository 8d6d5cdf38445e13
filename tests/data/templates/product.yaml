product:
  parameter_names_with_default_values:
    DTYPE: float
    WEIGHT_STORAGE: texture2d
  generate_variant_forall:
    WEIGHT_STORAGE:
      - VALUE: texture2d
      - VALUE: buffer
    DTYPE:
      - VALUE: float
      - VALUE: half
  shader_variants:
    - NAME: product
