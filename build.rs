//! Decides whether this target has a sandbox, and links the C++ runtime statically where it can.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=EVA_BUILD_WITHOUT_SANDBOX");
    println!("cargo::rustc-check-cfg=cfg(linux_sandbox)");
    let cfg = |name: &str| env::var(format!("CARGO_CFG_TARGET_{name}")).unwrap_or_default();
    let linux = cfg("OS") == "linux";
    // The variable lets a Linux machine compile what other systems get.
    if linux && ["x86_64", "aarch64"].contains(&&*cfg("ARCH")) && env::var_os("EVA_BUILD_WITHOUT_SANDBOX").is_none() {
        println!("cargo::rustc-cfg=linux_sandbox");
    }
    if linux && cfg("ENV") == "gnu" && env::var("HOST") == env::var("TARGET") {
        prefer_static_cpp_runtime();
    }
}

/// Loading libstdc++ for Luau would be a large share of every start. The linker takes the first
/// match on its search path, so a folder that holds only the archive selects it.
fn prefer_static_cpp_runtime() -> Option<()> {
    let compiler = env::var("CXX").unwrap_or("c++".into());
    let found = Command::new(compiler).arg("-print-file-name=libstdc++.a").output().ok()?;
    let folder = PathBuf::from(env::var_os("OUT_DIR")?);
    fs::copy(String::from_utf8(found.stdout).ok()?.trim(), folder.join("libstdc++.a")).ok()?;
    println!("cargo::rustc-link-search=native={}", folder.display());
    Some(())
}
