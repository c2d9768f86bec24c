"""When traffic is encrypted unasked. The mount tables are made up, in the kernel's spelling."""

import os

import pytest

from milkweed.config.host import protection
from milkweed.config.resolution import resolve

PROTECTED = [
    "nfs4 filer:/set rw,vers=4.2,sec=krb5p,addr=10.0.0.2",
    "nfs4 filer:/set rw,vers=4.2,sec=krb5i,addr=10.0.0.2",
    "nfs4 filer:/set rw,vers=4.2,sec=sys,xprtsec=mtls,addr=10.0.0.2",
    "nfs4 127.0.0.1:/ rw,vers=4.1,port=20049,sec=sys,addr=127.0.0.1",
    "cifs //filer/set rw,vers=3.1.1,seal",
    "ceph 10.0.0.2:3300:/ rw,name=lab,ms_mode=secure",
    "lustre 10.0.0.2@tcp:/keyed rw,flock",
    "fuse.gcsfuse set rw,user_id=0",
    "fuse.sshfs me@filer:/set rw,user_id=0",
    "fuse mountpoint-s3 rw,user_id=0",
    "ecryptfs /home/.private rw",
]
PLAIN = [
    "nfs4 filer:/set rw,vers=4.2,sec=sys,clientaddr=127.0.0.1,addr=10.0.0.2",
    "nfs4 filer:/set rw,vers=4.2,sec=krb5,addr=10.0.0.2",
    "ceph 10.0.0.2:3300:/ rw,name=lab,ms_mode=crc",
    "lustre 10.0.0.2@tcp:/open rw,flock,encrypt",
    "fuse mfs#master:9421 rw,user_id=0",
    "xfs /dev/sda rw",
]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    for name, flavour in (("keyed", "skpi"), ("open", "null")):
        (target := tmp_path / "osc" / f"{name}-OST0000-osc-ffff").mkdir(parents=True)
        (target / "srpc_info").write_text(f"rpc flavor:\t{flavour}\nbulk flavor:\t{flavour}\n")
    monkeypatch.setattr(protection, "LUSTRE_STATES", [tmp_path / "osc"])
    monkeypatch.setattr(protection, "BLOCK_DEVICES", tmp_path / "block")
    monkeypatch.setattr("milkweed.base.mounts.MOUNT_TABLE", tmp_path / "table")

    def mount(point, what):
        lines = ["1 0 8:1 / / rw - xfs /dev/root rw", f"2 1 0:77 / {point} rw - {what}"]
        (tmp_path / "table").write_text("\n".join(lines))

    return mount


@pytest.fixture
def pooled(data, tmp_path):
    def pooled(dataset=data, **flags):
        flags = {"listen": "127.0.0.1", "nodes": "2", "pool": str(tmp_path / "pool"), **flags}
        return resolve({"cache": [f"{tmp_path}/cache:1M"], **flags}, [str(dataset)])

    return pooled


@pytest.mark.parametrize("what", PROTECTED + PLAIN)
def test_the_datasets_mount_decides(mount, pooled, data, what):
    mount(data, what)
    settings = pooled().settings
    assert settings.encrypt == (what in PROTECTED)
    assert settings.protected_devices == ({os.makedev(0, 77)} if what in PROTECTED else set())


def test_so_does_a_mount_below_it_but_not_one_beside_it(mount, pooled, data):
    mount(data / "inner", PROTECTED[0])
    assert pooled().origins["encrypt"] == f"{data}/inner is encrypted"
    mount(f"{data}-beside", PROTECTED[0])
    assert not pooled().settings.encrypt


def test_an_archives_mount_counts(mount, pooled, data, tmp_path):
    (data / "set.tar").touch()
    mount(data, PROTECTED[0])
    assert pooled(f"{tmp_path}/shown={data}/*.tar").settings.encrypt


def test_an_encrypted_disk_counts(mount, pooled, data, tmp_path):
    (tmp_path / "block/0:77/dm").mkdir(parents=True)
    (tmp_path / "block/0:77/dm/uuid").write_text("CRYPT-LUKS2-0123-set\n")
    mount(data, "xfs /dev/mapper/set rw")
    assert pooled().settings.encrypt


@pytest.mark.parametrize("url", ["s3://lab/set", "gs://lab/set", "az://lab/set"])
def test_a_bucket_is_encrypted_whatever_the_option_says(pooled, tmp_path, export, url):
    export(MILKWEED_ENCRYPT=0)
    resolution = pooled(f"{tmp_path}/shown={url}")
    assert resolution.settings.encrypt and resolution.origins["encrypt"] == f"{url} is a bucket"
