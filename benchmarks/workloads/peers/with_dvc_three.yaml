stages:
  numbers:
    cmd: python with_dvc.py numbers ${size} numbers.json
    deps: [with_dvc.py]
    outs: [numbers.json]
  double:
    cmd: python with_dvc.py double numbers.json doubled.json
    deps: [with_dvc.py, numbers.json]
    outs: [doubled.json]
  total:
    cmd: python with_dvc.py total doubled.json result.json
    deps: [with_dvc.py, doubled.json]
    outs: [result.json]
