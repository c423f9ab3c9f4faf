# The globals of eva's scripts, for selene. Their types are in lua/eva.d.luau.
base: luau
globals:
  eva:
    any: true
  run:
    property: full-write
  check:
    property: full-write
  on_done:
    property: full-write
  on_dead:
    property: full-write
  INTERVAL:
    property: full-write
  WATCH:
    property: full-write
  TAIL:
    property: full-write
  TOPICS:
    property: full-write
  SETTLE:
    property: full-write
  ONCE:
    property: full-write
  PRIORITY:
    property: full-write
  WORKSPACE:
    property: full-write
  POLICY:
    property: full-write
