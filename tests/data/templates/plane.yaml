plane:
  parameter_names_with_default_values:
    DTYPE: float
  generate_variant_forall:
    DTYPE:
      - VALUE: float
      - VALUE: half
      - VALUE: uint32
  shader_variants:
    - NAME: plane
