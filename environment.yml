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
  - dask-core>=2026.1.2
  - distributed>=2026.1.2
  - filelock>=3.16.1
  - imagecodecs>=2026.3.6
  - ipykernel>=6.17.1,!=7.0.0,!=7.0.1
  - ipython>=7.34
  - ipywidgets>=8.1
  - jupyter_client>=7.4.4
  - jupyter_server>=2.13
  - jupyterlab>=4.2
  - matplotlib-base>=3.8.4
  - mrcfile>=1.5
  - nbformat>=5.7
  - numpy>=2.0
  - pillow>=12.3
  - psutil>=5.9
  - safetensors>=0.4
  - scikit-image>=0.24
  - scipy>=1.13
  - tifffile>=2026.3.3
  - tornado>=6.2
  - tqdm>=4.66
  - traitlets>=5.7
  - voila>=0.5.8
  - pip
  - pip:
      - .
