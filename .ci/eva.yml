# The globals of eva's scripts, for selene. Their types are in lua/eva.d.luau.
base: luau
globals:
  eva:
    any: true
  run:
    property: full-write
