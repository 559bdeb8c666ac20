# From this folder: conda env create -f environment.yml && conda activate nbkit && nbkit lab
name: nbkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - anywidget>=0.9.13
  - cloudpickle>=3
  - cryptography>=42
  - cupy>=14  # Harmless without a GPU. On macOS, remove this line. For several GPUs, add nccl, and nccl4py under pip.
  - cxx-compiler
  - distributed>=2025.9
  - filelock>=3.12
  - imagecodecs>=2024.9
  - ipykernel>=6.17.1,!=7.0.0,!=7.0.1
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  - mrcfile>=1.5
  - numpy>=2.0
  - pillow>=11.3
  - safetensors>=0.4
  - scikit-image>=0.24
  - scipy>=1.13
  - tifffile>=2024.8
  - tqdm>=4.66
  - voila>=0.5.8
  - pip
  - pip:
      - .
