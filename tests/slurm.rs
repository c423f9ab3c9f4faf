//! Maps on a real Slurm: a controller and three nodes on this machine. `scripts/real-programs` installs it.
#![allow(clippy::unwrap_used)]

mod support;

use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use support::*;

const ITEMS: usize = 500;

struct Slurm {
    world: World,
    model: Model,
    /// munge, the controller, and then the nodes.
    daemons: Vec<Running>,
}

impl Slurm {
    fn start() -> Self {
        let world = World::new();
        let listeners = [(); 4].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        let (root, user, host) = (world.root.display(), world.sh("id -un"), world.sh("hostname -s"));
        let nodes: String = (1..4)
            .map(|n| format!("NodeName=n{n} NodeHostname={host} NodeAddr=127.0.0.1 Port={} CPUs=1\n", ports[n]))
            .collect();
        let config = format!(
            "ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={}\nSlurmUser={user}\nSlurmdUser={user}\n\
            AuthInfo=socket={root}/munge.socket\nStateSaveLocation={root}/state\nSlurmctldPidFile={root}/controller.pid\n\
            SlurmdSpoolDir={root}/%n\nSlurmdPidFile={root}/%n.pid\nProctrackType=proctrack/linuxproc\nMpiDefault=none\n\
            SlurmdTimeout=6\nMaxArraySize=10\nSchedulerParameters=batch_sched_delay=0,sched_interval=1\n\
            {nodes}PartitionName=all Nodes=ALL Default=YES\n",
            ports[0]
        );
        world.set("SLURM_CONF", put(world.root.join("slurm.conf"), config).display());
        world.sh("cd ..; chmod 755 .; mkdir state n1 n2 n3 scratch; head -c 64 /dev/urandom > munge.key; chmod 600 munge.key");
        let daemon = |line: String| {
            Running(
                world
                    .command("bash")
                    .args(["-c", &format!("cd ..; exec /usr/sbin/{line} >> daemons.log 2>&1")])
                    .spawn()
                    .unwrap(),
            )
        };
        let files = format!(
            "--key-file={root}/munge.key --socket={root}/munge.socket --pid-file={root}/munge.pid --seed-file={root}/munge.seed"
        );
        let mut daemons = vec![daemon(format!("munged --foreground --force {files}"))];
        until(|| world.root.join("munge.socket").exists());
        daemons.push(daemon("slurmctld -D".into()));
        daemons.extend((1..4).map(|n| daemon(format!("slurmd -D -N n{n}"))));
        until(|| world.sh("sinfo -h -t idle -o %D || cat ../daemons.log >&2") == "3");
        world.config(&format!("[slurm]\nscratch = '{root}/scratch'"));
        put(world.root.join("items"), (0..ITEMS).map(|item| format!("{item}\n")).collect::<String>());
        let model = world.scripted(|request| match request.results().len() {
            0 => shell(&format!("echo {} >> effects", request.user())),
            _ => say(&request.user()),
        });
        Self { world, model, daemons }
    }

    fn map(&self, flags: &[&str]) -> Running {
        let (world, mut command) = (&self.world, self.world.command(EVA));
        command.args(["map", "--input", "{}", "--json", "--out", world.dir()]).args(flags).stderr(Stdio::null());
        let (items, rows) =
            (std::fs::File::open(world.root.join("items")), std::fs::File::create(world.root.join("rows")));
        Running(command.stdin(items.unwrap()).stdout(rows.unwrap()).spawn().unwrap())
    }

    fn midway(&self) -> Running {
        let running = self.map(&["--on=slurm"]);
        until(|| self.model.count() > ITEMS / 3);
        running
    }

    /// One row for each item, in order. A command may be missing where it was cut off, and is never there twice.
    fn assert_ends(&self, mut running: Running, code: i32, most_cut_off: usize) -> usize {
        let (world, began) = (&self.world, Instant::now());
        while running.0.try_wait().unwrap().is_none() {
            assert!(began.elapsed() < Duration::from_secs(300), "{}", read(world.task.join("output.txt")));
            std::thread::sleep(Duration::from_millis(10));
        }
        let rows: Vec<Value> =
            read(world.root.join("rows")).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!((running.code(), rows.len()), (code, ITEMS), "{}", read(world.task.join("output.txt")));
        let done = rows.iter().filter(|row| row["state"] == "done" && row["result"] == row["item"]).count();
        assert_eq!(done + rows.iter().filter(|row| row["error"].is_string()).count(), ITEMS);
        let effects = read(world.work.join("effects"));
        let distinct = effects.lines().collect::<std::collections::HashSet<_>>().len();
        assert!(distinct == effects.lines().count() && distinct + most_cut_off >= done);
        assert_eq!(
            (world.eva(&["audit", "verify"]).code, world.states().iter().filter(|state| *state == "done").count()),
            (0, done + usize::from(code == 0))
        );
        done
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        self.world.command("scancel").arg("--me").status().unwrap();
        let began = Instant::now();
        while !self.world.sh("squeue -h -t running,completing -w n2,n3").is_empty()
            && began.elapsed() < Duration::from_secs(10)
        {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

#[test]
#[ignore = "needs Slurm"]
fn every_item_ends_once() {
    let slurm = Slurm::start();
    for place in ["--on=slurm", "--on=local"] {
        put(slurm.world.work.join("effects"), "");
        slurm.world.sh("rm -rf ../task ../home/journal");
        let began = Instant::now();
        let mut running = slurm.map(&[place]);
        running.0.wait().unwrap();
        // The harness keeps what `println!` prints.
        writeln!(std::io::stderr(), "{ITEMS} items {place}: {:.1?}", began.elapsed()).unwrap();
        assert_eq!(slurm.assert_ends(running, 0, 0), ITEMS);
    }
    assert_eq!(slurm.world.sh("squeue -h -r -t all -o %N | sort -u | xargs"), "n1 n2 n3");
}

#[test]
#[ignore = "needs Slurm"]
fn a_node_is_killed_on_the_way() {
    let mut slurm = Slurm::start();
    let running = slurm.midway();
    let is_there = |pid: &String| {
        let variables = read(format!("/proc/{pid}/environ"));
        variables.contains("SLURMD_NODENAME=n1\0")
            && variables.contains(&format!("SLURM_CONF={}/", slurm.world.root.display()))
    };
    // The node must be at work, and its job's keeper must go too, or it would tell the controller.
    let mut doomed = Vec::new();
    until(|| {
        doomed = std::fs::read_dir("/proc")
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter(is_there)
            .collect();
        doomed.len() > 2
    });
    let job = doomed.iter().find(|pid| read(format!("/proc/{pid}/cmdline")).contains("__job")).unwrap();
    let keeper = read(format!("/proc/{job}/stat")).split(' ').nth(3).unwrap().to_owned();
    assert_eq!(read(format!("/proc/{keeper}/comm")), "slurmstepd\n");
    slurm.world.sh(&format!("kill -9 {keeper} {} || true", doomed.join(" ")));
    drop(slurm.daemons.remove(2));
    assert_eq!(slurm.assert_ends(running, 0, 4), ITEMS);
    assert_has(&read(slurm.world.task.join("output.txt")), &["on n1"]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_requeue_interrupts_commands_and_fails_none() {
    let slurm = Slurm::start();
    put(slurm.world.root.join("items"), "1\n2\n3\n4\n");
    let mut running = slurm.map(&["--on=slurm", "--done-when", "echo >> checking; sleep 3"]);
    until(|| read(slurm.world.work.join("checking")).len() == 4);
    slurm.world.sh("scontrol requeue $(squeue -h -o %i)");
    assert!(running.0.wait().unwrap().success());
    assert!(!slurm.world.eva(&["log", slurm.world.dir(), "--tree"]).stdout.contains("failed\n"));
    assert_eq!((slurm.model.count(), read(slurm.world.work.join("checking")).len()), (8, 8));
}

#[test]
#[ignore = "needs Slurm"]
fn the_parent_is_killed_and_run_again() {
    let slurm = Slurm::start();
    drop(slurm.midway());
    let asked = slurm.model.count();
    until(|| slurm.model.count() > asked + 50);
    assert_eq!(slurm.assert_ends(slurm.map(&["--on=slurm"]), 0, 0), ITEMS);
    assert_eq!((slurm.model.count(), slurm.world.sh("squeue -h -r -t all | wc -l")), (2 * ITEMS, "16".into()));
}

#[test]
#[ignore = "needs Slurm"]
fn a_stop_cancels_the_jobs_and_the_map_goes_on_later() {
    let slurm = Slurm::start();
    let running = slurm.midway();
    slurm.world.eva(&["stop", slurm.world.dir()]);
    assert!(slurm.assert_ends(running, 130, 0) < ITEMS);
    until(|| slurm.world.sh("squeue -h").is_empty());
    assert_eq!(slurm.assert_ends(slurm.map(&[]), 0, 12), ITEMS);
}
