//! Parses a command line that starts Python.

use std::path::Path;

/// A command line that starts a Python interpreter, parsed as the interpreter parses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PythonCommand<'a> {
    /// What the interpreter runs.
    pub target: PythonTarget<'a>,
    /// Whether `-I`, `-E` or `-S` keeps it from loading a `sitecustomize` on `PYTHONPATH`.
    pub isolated: bool,
}

/// What a Python interpreter is told to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PythonTarget<'a> {
    /// A file or a folder.
    Script(&'a str),
    /// The module after `-m`.
    Module(&'a str),
    /// The program after `-c`.
    Code,
}

impl<'a> PythonCommand<'a> {
    /// Returns `None` unless `argv` runs a script, a module or code under `python`, `python3.12` or the like.
    pub fn parse(argv: &'a [String]) -> Option<Self> {
        let mut words = argv.iter().map(String::as_str);
        let version = file_name(words.next()?).strip_prefix("python")?;
        if !version.trim_end_matches('t').chars().all(|c| c.is_ascii_digit() || c == '.') {
            return None;
        }

        let mut isolated = false;
        loop {
            let word = words.next()?;
            let Some(flags) = word.strip_prefix('-') else {
                return Some(Self { target: PythonTarget::Script(word), isolated });
            };
            if flags == "-check-hash-based-pycs" {
                words.next();
                continue;
            }
            for (at, flag) in flags.char_indices() {
                let rest = &flags[at + flag.len_utf8()..];
                let mut value = || if rest.is_empty() { words.next() } else { Some(rest) };
                match flag {
                    'I' | 'E' | 'S' => isolated = true,
                    'c' => return Some(Self { target: PythonTarget::Code, isolated }),
                    'm' => return Some(Self { target: PythonTarget::Module(value()?), isolated }),
                    'W' | 'X' => {
                        value();
                        break;
                    }
                    _ => {}
                }
            }
        }
    }

    /// Whether it runs torchrun or a similar launcher, which starts the workers instead of being one.
    pub fn is_launcher(&self) -> bool {
        match self.target {
            PythonTarget::Script(path) => matches!(file_name(path), "torchrun" | "dlrover-run"),
            PythonTarget::Module(name) => matches!(
                name,
                "torch.distributed.run" | "torch.distributed.launch" | "dlrover.trainer.torch.elastic_run"
            ),
            PythonTarget::Code => false,
        }
    }
}

fn file_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::{PythonTarget::*, *};

    #[test]
    fn command_lines_are_read_as_the_interpreter_reads_them() {
        let cases = [
            ("python train.py -m x", Some((Script("train.py"), false))),
            ("/opt/env/bin/python3.12 -u -X faulthandler train.py", Some((Script("train.py"), false))),
            ("python3 -Wignore::ImportWarning train.py", Some((Script("train.py"), false))),
            ("python -um pkg.train", Some((Module("pkg.train"), false))),
            ("python -Impkg.train", Some((Module("pkg.train"), true))),
            ("python -E -c pass", Some((Code, true))),
            ("python -u", None),
            ("python-config train.py", None),
            ("bash -c python", None),
        ];
        for (line, expected) in cases {
            let argv: Vec<_> = line.split(' ').map(String::from).collect();
            let parsed = PythonCommand::parse(&argv).map(|command| (command.target, command.isolated));
            assert_eq!(parsed, expected, "{line}");
        }
    }
}
