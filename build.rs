//! Decides whether this target has a sandbox, and links the binary for a fast start.

use std::path::{Path, PathBuf};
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
    if linux && cfg("ENV") == "gnu" && !cfg("FEATURE").contains("crt-static") && env::var("HOST") == env::var("TARGET")
    {
        // Relocating the binary's tables would dirty most of a megabyte in every process.
        println!("cargo::rustc-link-arg-bins=-no-pie");
        if env::var("PROFILE").is_ok_and(|profile| profile == "release") && uses_lld() {
            let order = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join("hot-code.ld");
            println!("cargo::rerun-if-changed=hot-code.ld");
            println!("cargo::rustc-link-arg-bins=-T{}", order.display());
        }
        let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
        println!("cargo::rustc-link-search=native={}", folder.display());
        link_statically("libstdc++.a", &folder.join("libstdc++.a"));
        link_statically("libgcc_eh.a", &folder.join("libgcc_s.a"));
    }
}

/// Rust's default linker on x86-64, which the script that orders the code is written for.
fn uses_lld() -> bool {
    let chosen = env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("link"))
        || env::var_os("RUSTC_LINKER").is_some();
    env::var("TARGET").is_ok_and(|target| target == "x86_64-unknown-linux-gnu") && !chosen
}

/// Each shared library is loaded at every start. The linker takes the first match on its search
/// path, so an archive in an earlier folder stands in for one, where the compiler has that archive.
fn link_statically(archive: &str, stand_in: &Path) -> Option<u64> {
    let compiler = env::var("CXX").unwrap_or("c++".into());
    let found = Command::new(compiler).arg(format!("-print-file-name={archive}")).output().ok()?;
    fs::copy(String::from_utf8(found.stdout).ok()?.trim(), stand_in).ok()
}
