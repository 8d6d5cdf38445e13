@echo off
rem Finds a Python for scripts\launch.py, which does the rest.
setlocal
set lab_python=
for %%p in (py python "%CONDA_PYTHON_EXE%") do if not defined lab_python (
  %%p -c "import sys; sys.exit(sys.version_info < (3, 8))" >nul 2>&1 && set "lab_python=%%~p"
)
if not defined lab_python (
  echo lab: run this in a conda prompt, or install Python 3.11 or later. 1>&2
  exit /b 1
)
"%lab_python%" -I "%~dp0scripts\launch.py" %*
