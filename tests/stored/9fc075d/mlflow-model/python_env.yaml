python: 3.11.7
build_dependencies:
- pip==23.2.1
- setuptools==84.2.1
- wheel==0.46.3
dependencies:
- -r requirements.txt
