name: etvk-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14
  # Vulkan: the loader, the shader compiler, a CPU driver and the validation layer.
  # conda has no selectors here, so on a Mac ./lab adds mesa-kosmickrisp, the driver for Metal.
  - libvulkan-loader
  - shaderc
  - mesa-lavapipe
  - vulkan-validation-layers
  - cffi
  - cloudpickle
  - jinja2
  - platformdirs
  - psutil
  - tqdm
  - pandas
  - matplotlib-base
  - jupyterlab
  - ipywidgets
  - anywidget
  - pip
  - pip:
      - vulkan==1.3.275.1
      - executorch==1.5.1
      - pygraphviz>=2
      - flatbuffers
      - safetensors
      - transformers>=5
      # Tests and checks.
      - pytest
      - pytest-xdist
      - expecttest
      - hypothesis
      - nbclient
      - playwright
      - distributed
      - build
      - hatchling
      # A new release of either may object to code that has not changed.
      - ruff==0.17.8
      - mypy==2.5.0
